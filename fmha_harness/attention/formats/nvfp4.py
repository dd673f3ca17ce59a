"""NVFP4: e2m1 codes, an e4m3 scale for each 16 channels, and `k_scale` or `v_scale` on top."""

from dataclasses import replace

from fmha_harness.attention.cache_format import CacheFormat, in_blocks, times_blocks
from fmha_harness.attention.format import Tensor
from fmha_harness.attention.formats.e2m1 import FORMAT as E2M1
from fmha_harness.attention.formats.e4m3 import FORMAT as E4M3

_BLOCK, _TOKENS = 16, 4


def _encode(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks, largest = in_blocks(values, _BLOCK)
    scales = E4M3.encode(largest / E2M1.largest)
    divisor = scales.float()[..., None]
    return E2M1.encode((blocks / divisor).where(divisor > 0, 0).flatten(-2)), scales


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    return times_blocks(E2M1.decode(codes), scales.float(), _BLOCK)


def _swizzled(name: str, page: Tensor) -> Tensor:
    """Within a head, V's scale s of token t lies at (t // 4) * 4S + 4s + t % 4, where a token has S."""
    if name != "v_block_scales":
        return page
    tokens, heads, scales = page.shape
    by_head = page.transpose(0, 1).reshape(heads, tokens // _TOKENS, _TOKENS, scales)
    return by_head.transpose(2, 3).reshape(heads, tokens, scales).transpose(0, 1)


NVFP4 = CacheFormat(
    name="nvfp4",
    encode=_encode,
    decode=_decode,
    largest=E2M1.largest * E4M3.largest,
    block_scales=True,
    head_size_multiple=_BLOCK,
)
SWIZZLED = replace(
    NVFP4, name="nvfp4_swizzled", page_order=_swizzled, head_size_multiple=64, page_size_multiple=_TOKENS
)
"""As the trtllm-gen kernels for sm100 read it."""
