"""JAX's Pallas split-KV decode over a paged cache, for GPUs, in interpret mode."""

import jax
import torch
from jax._src.pallas import hlo_interpreter
from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

from fmha_harness import kernel

_PAGES_A_BLOCK = 2


def _move_blocks_as_integers():
    """To replace one block of a bf16 array, XLA widens all of it. So a large grid would take many minutes."""
    read, write = hlo_interpreter._dynamic_slice, hlo_interpreter._dynamic_update_slice

    def bits(array):
        return array.view("uint16") if array.dtype.itemsize == 2 else array

    def read_bits(start, shape, array, squeezed):
        return read(start, shape, bits(array), squeezed).view(array.dtype)

    def write_bits(start, shape, array, block, squeezed):
        return write(start, shape, bits(array), bits(block), squeezed).view(array.dtype)

    hlo_interpreter._dynamic_slice, hlo_interpreter._dynamic_update_slice = read_bits, write_bits


_move_blocks_as_integers()


@kernel(
    precisions=("fp32", "fp16_fp32", "bf16"),
    query_lens=1,
    vary={"splits": (1, 4)},
    finite_padding=True,  # it loads whole blocks of pages
    equal_head_dims=True,
    devices="cpu",
    contiguous=True,
    differentiable=False,
    compiles=True,  # for each shape
)
def attention(q, k, v, block_table, kv_lens, scale, softcap=None, splits=1):
    whole = _PAGES_A_BLOCK * splits  # it asks that of the table's width
    table = torch.nn.functional.pad(block_table, (0, -block_table.shape[1] % whole))
    options = {"k_splits": splits, "pages_per_compute_block": _PAGES_A_BLOCK, "attn_logits_soft_cap": softcap}
    pools = (pool.permute(2, 0, 1, 3) for pool in (k, v))
    arrays = (jax.dlpack.from_dlpack(x.contiguous()) for x in (q[:, 0] * scale, *pools, table, kv_lens))
    found = paged_attention(*arrays, interpret=True, **options).block_until_ready()
    return torch.from_dlpack(found)[:, None]
