"""DeepSeek-V3.2's MLA cache, of 656 bytes a token: 512 e4m3 codes, an fp32 scale for each 128 of them, and
64 rotary channels in bf16."""

from fmha_harness.attention.cache_format import CacheFormat, in_blocks, times_blocks
from fmha_harness.attention.format import Tensor, torch
from fmha_harness.attention.formats.e4m3 import FORMAT as E4M3

_LATENT, _ROTARY, _BLOCK = 512, 64, 128
_BYTES = (_LATENT, 4 * _LATENT // _BLOCK, 2 * _ROTARY)


def _encode(values: Tensor) -> Tensor:
    blocks, largest = in_blocks(values[..., :_LATENT], _BLOCK)
    scales = (largest / E4M3.largest).clamp(min=2.0**-126)
    parts = (E4M3.encode(blocks / scales[..., None]).flatten(-2), scales, values[..., _LATENT:].bfloat16())
    return torch().cat([part.contiguous().view(torch().uint8) for part in parts], -1)


def _decode(data: Tensor) -> Tensor:
    types = (E4M3.dtype, torch().float32, torch().bfloat16)
    parts = (part.clone(memory_format=torch().contiguous_format) for part in data.split(_BYTES, -1))
    codes, scales, rotary = (part.view(dtype).float() for part, dtype in zip(parts, types, strict=True))
    return torch().cat([times_blocks(codes, scales, _BLOCK), rotary], -1)


FP8_DS_MLA = CacheFormat(
    name="fp8_ds_mla", encode=_encode, decode=_decode, mla_dims=(_LATENT + _ROTARY, _LATENT)
)
