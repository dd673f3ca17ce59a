"""ncnn's `SDPA` layer, with fp32 or bf16 storage."""

import ncnn
import numpy as np
import torch
from _masks import additive

from fmha_harness import kernel

_NOT_EMPTY = {"query_lens": range(1, 2**31), "key_lens": range(1, 2**31)}  # an empty Mat is a missing one


@kernel(
    precisions=("fp32", "bf16"),
    refuses=lambda case: "a scale of 0 asks for its default" if case.scale_bmm1 == 0 else None,
    devices="cpu",
    contiguous=True,
    differentiable=False,
    **_NOT_EMPTY,
)
def attention(q, k, v, scale, causal=False, mask=None, bias=None):
    mask = additive(q.shape[2], k.shape[2], causal, mask, bias)
    inputs = {"q": q, "k": k, "v": v} | ({} if mask is None else {"mask": mask.expand(len(q), -1, -1, -1)})
    layers = [f"Input {name} 0 1 {name}" for name in inputs]
    layers += [f"SDPA sdpa {len(inputs)} 1 {' '.join(inputs)} out 5={int(mask is not None)} 6={scale:.8e}"]
    net, outputs = ncnn.Net(), []
    net.opt.num_threads, net.opt.use_bf16_storage = torch.get_num_threads(), q.dtype == torch.bfloat16
    net.opt.use_vulkan_compute = net.opt.use_fp16_storage = net.opt.use_fp16_packed = False
    net.load_param_mem("\n".join(["7767517", f"{len(layers)} {len(layers)}", *layers, ""]))
    net.load_model(ncnn.DataReaderFromEmpty())
    for at in range(len(q)):  # it has no batch
        with net.create_extractor() as extractor:
            for name, tensor in inputs.items():
                array = tensor[at].float().contiguous().numpy()
                extractor.input(name, ncnn.Mat(array).clone())
            outputs.append(np.array(extractor.extract("out")[1]))
    return torch.from_numpy(np.stack(outputs)).to(q.dtype)
