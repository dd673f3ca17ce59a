"""torch's `flex_attention`: eager, which holds all the scores, and compiled, which fuses them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.fx.experimental._config as shapes
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask, flex_attention

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band

# Past its limit of eight variants, dynamo would run the eager kernel in place of the compiled one.
_NO_LIMIT = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
_compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)
_MASK_ROOM = 1 << 20

Mod = Callable[..., Tensor]


def _unfused(q: Tensor, *args: Any, **options: Any) -> Any:
    """Even eager `flex_attention` traces each new variant, which only its backward pass needs."""
    with torch.compiler.set_stance("default" if q.requires_grad else "force_eager"):
        return flex_attention(q, *args, **options)


def _fused(q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
    """A variant takes seconds to compile, so each is made for all lengths and strides at once."""
    if q.device.type != "cpu":  # the CUDA lowering of torch 2.11 must know that a head count is 1
        return _compiled(q, k, v, *args, **options)
    q = q.clone(memory_format=torch.contiguous_format)  # each order of Q's strides would be one more
    with shapes.patch(use_duck_shape=False, backed_size_oblivious=True):  # type: ignore[attr-defined]
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                return _compiled(q, k, v, *args, **options)
        except RuntimeError as error:
            if "fail_on_recompile" not in str(error):
                raise
        _compiled(q, _with_gaps(k), _with_gaps(v), *args, **options)
        return _compiled(q, k, v, *args, **options)


def _with_gaps(tensor: Tensor) -> Tensor:
    """No stride of this follows from the sizes, so the compiler assumes nothing about them."""
    batch, heads, length, dim = tensor.shape
    whole = tensor.new_zeros(batch, heads + 1, length + 1, dim + 16)
    return whole[:, :heads, :length, :dim].detach().requires_grad_(tensor.requires_grad)


def _adapter(flex: Callable[..., Any], **declared: Any) -> Callable[..., Any]:
    @kernel(precisions=("fp16_fp32", "bf16", "fp32"), **declared)
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        causal: bool = False,
        window: Window | None = None,
        chunk_size: int | None = None,
        mask: Tensor | None = None,
        return_lse: bool = False,
        bias: Tensor | None = None,
        score_mod: Mod | None = None,
        mask_mod: Mod | None = None,
        block_mask: Tensor | None = None,
        block_size: int = 128,
    ) -> Any:
        queries, keys, sides = q.shape[2], k.shape[2], band(causal, window)
        masks = [] if mask_mod is None else [mask_mod]
        if mask is not None:
            masks.append(_lookup(mask))
        if block_mask is not None:
            masks.append(_by_blocks(_lookup(block_mask), block_size))
        blocks = None
        if masks or chunk_size or sides != (None, None):
            visible = and_masks(_band_and_chunk(queries, keys, sides, chunk_size, q.device), *masks)
            batch, heads = q.shape[:2] if masks else (None, None)
            blocks = create_block_mask(visible, batch, heads, queries, keys, q.device, block_size)
        modify = _score_mod(softcap, alibi_slopes, bias, score_mod, keys - queries, q.device)
        options = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
        with torch._dynamo.config.patch(_NO_LIMIT):
            out, extras = flex(q, k, v, modify, blocks, return_aux=AuxRequest(lse=return_lse), **options)
        return (out, extras.lse) if return_lse else out

    return attention


def _score_mod(
    softcap: float | None,
    slopes: Tensor | None,
    bias: Tensor | None,
    last: Mod | None,
    offset: int,
    device: torch.device,
) -> Mod | None:
    if not softcap and slopes is None and bias is None:
        return last
    # Numbers are captured as tensors, so that a new value is not a new kernel.
    cap = torch.tensor(float(softcap), device=device) if softcap else None
    first = torch.tensor(offset, device=device)
    if slopes is not None:
        slopes = slopes.clone()
        torch._dynamo.mark_static(slopes)

    def modify(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        score = score if cap is None else cap * torch.tanh(score / cap)
        score = score if slopes is None else score - slopes[head] * (first + row - key).abs()
        score = score if bias is None else score + bias[batch, head, row, key]
        return score if last is None else last(score, batch, head, row, key)

    return modify


def _band_and_chunk(
    queries: int, keys: int, sides: Window, chunk_size: int | None, device: torch.device
) -> Mod:
    everything = queries + keys
    first = torch.tensor(keys - queries, device=device)
    left, right = (torch.tensor(everything if side is None else side, device=device) for side in sides)
    chunk = torch.tensor(chunk_size or 0, device=device)

    def visible(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        position = first + row
        seen = (key >= position - left) & (key <= position + right)
        return seen & ((chunk == 0) | (key // chunk.clamp(min=1) == position // chunk.clamp(min=1)))

    return visible


def _by_blocks(lookup: Mod, size: int) -> Mod:
    return lambda batch, head, row, key: lookup(batch, head, row // size, key // size)


def _lookup(mask: Tensor) -> Mod:
    """Reads a flat copy of a fixed size: torch 2.13 miscompiles the sizes of a captured tensor on a CPU."""
    room = _MASK_ROOM
    while room < mask.numel():
        room *= 16
    flat = mask.new_zeros(room)
    flat[: mask.numel()] = mask.flatten()
    torch._dynamo.mark_static(flat)
    heads, rows, keys = (torch.tensor(size, device=mask.device) for size in mask.shape[1:])
    return lambda batch, head, row, key: flat[((batch * heads + head) * rows + row) * keys + key]


def _on_cpu(case: FmhaArgs) -> bool:
    return case.force_cpu or case.torch_device == "cpu" or not torch.accelerator.is_available()


def _refusal(case: FmhaArgs) -> str | None:
    if case.backward and _on_cpu(case):
        return "flex_attention has no backward pass on a CPU"
    return None


def _compiled_refusal(case: FmhaArgs) -> str | None:
    if case.save_softmax and _on_cpu(case):
        return "compiled flex_attention returns no LSE on a CPU"
    if not _on_cpu(case) and min(case.head_dim, case.head_dim_v or 16) < 16:
        return "compiled flex_attention needs head sizes of at least 16 on a GPU"
    return _refusal(case)


attention = _adapter(_unfused, refuses=_refusal)
# A captured bias has the sizes that torch 2.13 miscompiles, and each block size would be one more variant.
compiled = _adapter(_fused, compiles=True, refuses=_compiled_refusal, unclaims=("bias", "block_mask"))
