"""An engine's whole step on a quantized cache, in plain torch, with a switch for each quiet fault.

It has its own code for each format. Each is a kernel by its name:
`fmha-harness check tests/oracle/zoo_caches.py:swizzle_read_as_plain`.
"""

import inspect
import math
from functools import partial

import torch
from zoo_serving import attend, rotate

from fmha_harness import CacheFormat, kernel

E4M3 = torch.float8_e4m3fn
FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
LARGEST = {"e4m3": 448, "int8": 127, "int4": 7, "nvfp4": 6 * 448, "nvfp4_swizzled": 6 * 448}


def paired(nibbles):
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte()


def unpaired(data, on=lambda switch: False):
    halves = [data % 16, data // 16]
    return torch.stack(halves[::-1] if on("nibbles_swapped") else halves, -1).flatten(-2).long()


def to_fp4(x):
    return paired((x.abs()[..., None] - x.new_tensor(FP4)).abs().argmin(-1) + 8 * (x < 0))


def from_fp4(data, on):
    return torch.tensor([*FP4, *(-size for size in FP4)])[unpaired(data, on)]


def block_max(x, size):
    return x.unflatten(-1, (-1, size)).abs().amax(-1)


def spread(scales, size):
    return scales.float().repeat_interleave(size, -1)


def with_offsets(x):
    """A user's format: 8 unsigned bits, and for each 16 channels an offset and a step in fp32."""
    low, high = x.unflatten(-1, (-1, 16)).aminmax(dim=-1)
    step = ((high - low) / 255).clamp(min=1e-30)
    codes = ((x - spread(low, 16)) / spread(step, 16)).round().clamp(0, 255).byte()
    return codes, torch.cat([low, step], -1)


def without_offsets(codes, scales):
    low, step = scales.chunk(2, -1)
    return codes * spread(step, 16) + spread(low, 16)


def scales_by_channel_first(name, page):
    return page.permute(2, 0, 1).reshape(page.shape) if name.endswith("scales") else page


OFFSETS = CacheFormat(
    name="offsets",
    encode=with_offsets,
    decode=without_offsets,
    block_scales=True,
    page_order=scales_by_channel_first,
    head_size_multiple=16,
)


def encode(format, x, on):
    """The data, and the block scales or None."""
    if format == "e4m3":
        if on("append_truncates"):
            x = (x.view(torch.int32) & -(1 << 20)).view(torch.float32)
        most = 240 if on("append_saturates_early") else 448
        return x.clamp(-most, most).to(E4M3), None
    if format in ("int8", "int4"):
        codes = x.abs().add(0.5).floor().copysign(x).nan_to_num(0)
        codes = (
            codes.int() if on("append_wraps_around") else codes.clamp(-LARGEST[format], LARGEST[format]).int()
        )
        return codes.char() if format == "int8" else paired(codes % 16), None
    if format.startswith("nvfp4"):
        scales = (block_max(x, 16) * (1 / 6)).clamp(max=448).to(E4M3)
        divisor = block_max(x, 16) / 6 if on("codes_from_the_unrounded_scale") else scales
        return to_fp4((x / spread(divisor, 16)).nan_to_num(0, 0, 0)), scales
    if format == "mxfp4":
        exponents = (block_max(x, 32).double() / 6).log2().ceil().clamp(-127, 127)
        return to_fp4(x / spread(exponents.exp2(), 32)), (exponents + 127).byte()
    if format == "fp8_ds_mla":
        scales = (block_max(x[..., :512], 128) / 448).clamp(min=1e-30)
        codes = (x[..., :512] / spread(scales, 128)).clamp(-448, 448).to(E4M3)
        parts = (codes, scales, x[..., 512:].bfloat16())
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1), None
    return with_offsets(x)


def decode(format, data, scales, on):
    if format in ("e4m3", "int8"):
        return data.float()
    if format == "int4":
        return (unpaired(data, on) + 8) % 16 - 8.0
    if format.startswith("nvfp4"):
        return from_fp4(data, on) * spread(
            scales[..., :1].expand_as(scales) if on("first_block_scale") else scales, 16
        )
    if format == "mxfp4":
        return from_fp4(data, on) * spread((scales.double() - 127 - on("exponent_bias_of_128")).exp2(), 32)
    if format == "fp8_ds_mla":
        codes, scales, rotary = (part.flatten().clone() for part in data.split((512, 16, 128), -1))
        rotary = rotary.view(torch.float16 if on("rotary_part_read_as_fp16") else torch.bfloat16)
        scales = scales.view(torch.float32).view(-1, 4)
        latent = codes.view(E4M3).view(-1, 512).float() * spread(
            scales.flip(1) if on("tile_scales_reversed") else scales, 128
        )
        return torch.cat([latent, rotary.view(-1, 64).float()], -1).view(*data.shape[:-1], 576)
    return without_offsets(data, scales)


class Pool:
    """K or V as [pages, size, heads, n], with its scales."""

    def __init__(self, name, data, given, format, kind, on):
        self.name, self.format, self.kind, self.on = name, format, kind, on
        parts = [data, given.get(f"{name}_block_scales"), given.get(f"{name}_scale")]
        if given["heads_first"]:
            parts = [p.transpose(1, 2) if torch.is_tensor(p) and p.dim() > 2 else p for p in parts]
        self.data, self.blocks, self.scale = parts

    def scale_at(self, b, pages, rows):
        if self.format not in LARGEST or self.kind == "tensor":
            return self.scale if self.format in LARGEST else 1.0
        scale = self.scale
        if self.kind == "token":
            scale = scale[pages, rows * (not self.on("scale_of_the_pages_first_token"))]
        elif self.kind == "batch_head":
            scale = scale[b * (not self.on("scale_of_first_sequence"))]
        if self.on("scale_of_first_head") and self.name == "k":
            scale = scale[..., :1]
        return (scale.bfloat16().float() if self.on("scales_in_16_bits") else scale)[..., None]

    def block_places(self, pages, rows, *, is_read):
        size, heads, count = self.blocks.shape[1:]
        t, h, s = rows[:, None, None], torch.arange(heads)[:, None], torch.arange(count)
        is_swizzled = self.format == "nvfp4_swizzled" and self.name == "v"
        if is_swizzled and not self.on("swizzle_read_as_plain" if is_read else "swizzle_written_as_plain"):
            flat = t // 4 * 4 * count + 4 * s + t % 4
            return pages[:, None, None], flat // count, h, flat % count
        if self.format == "offsets" and not self.on("own_order_read_as_plain"):
            flat = (s * size + t) * heads + h
            return pages[:, None, None], flat // (heads * count), flat // count % heads, flat % count
        return pages, rows

    def read(self, b, pages, rows):
        data = raw(self.data)[pages, rows].view(self.data.dtype)
        if not self.format:
            return data.float()
        blocks = self.blocks
        if blocks is not None:
            blocks = raw(blocks)[self.block_places(pages, rows, is_read=True)].view(blocks.dtype)
        return decode(self.format, data, blocks, self.on) * self.scale_at(b, pages, rows)

    def write(self, b, pages, rows, x):
        if not self.format:
            self.data[pages, rows] = x.to(self.data.dtype)
            return
        x = x.float()
        if self.kind == "token" and self.format in LARGEST and not self.on("append_keeps_the_old_scale"):
            self.scale[pages, rows] = (x.abs().amax(-1) / LARGEST[self.format]).clamp(min=1e-6)
        scale = self.scale_at(b, pages, rows)
        data, blocks = encode(
            self.format, x * scale if self.on("append_multiplies") else x * (1 / scale), self.on
        )
        raw(self.data)[pages, rows] = raw(data)
        if blocks is not None:
            raw(self.blocks)[self.block_places(pages, rows, is_read=False)] = raw(blocks)


def raw(tensor):
    return tensor.view(torch.uint8) if tensor.dtype == E4M3 else tensor


def engine(names, format, *switches, **declared):
    on, names, plan = switches.count, ["scale", "causal", *names.split()], {}
    format_name, kind = getattr(format, "name", format), declared.get("kv_scales", "tensor")

    def attention(q, k, v, **given):
        packed, paged = "cu_seqlens_q" in given, "block_table" in given
        given["heads_first"] = heads_first = not paged and declared.get("layout") != "bshd"
        own = format_name if k.dtype != q.dtype else None
        pools = [Pool(name, x, given, own, kind, on) for name, x in zip("kv", (k, v), strict=True)]
        pools, size = pools[: 1 if declared.get("shared_kv") else 2], pools[0].data.shape[1]
        dv = v.shape[-1] * (2 if own in ("int4", "mxfp4") or "nvfp4" in (own or "") else 1)
        out = q.new_full((*q.shape[:-1], dv), math.nan)
        starts = given["cu_seqlens_q"].tolist() if packed else None
        lengths = [size] * len(q) if given.get("kv_lens") is None else given["kv_lens"].tolist()
        slots, appends = given.get("slot_mapping"), given.get("k_new") is not None
        real = len(lengths)
        if on("plan_keeps_the_real_count"):
            real = max((b + 1 for b, length in enumerate(lengths) if length), default=0)
            plan.update({} if plan.get("of") is given["kv_lens"] else {"of": given["kv_lens"], "real": real})
            real = plan["real"]

        def rows_of(tensor, b):
            """[rows, heads, dim]"""
            if packed:
                return tensor[starts[b] : starts[b + 1]]
            return tensor[b].transpose(0, 1) if heads_first else tensor[b]

        def turned(x, first):
            if given.get("rotary_cos") is None:
                return x
            tables = given["rotary_cos"], given["rotary_sin"], given.get("rotary_interleaved")
            return rotate(x.transpose(0, 1), first, *tables, on).transpose(0, 1)

        if appends and slots is not None and (dummy := (slots < 0).nonzero()[:1, 0].tolist()):
            row = given["k_new"].transpose(1, 2) if heads_first else given["k_new"]
            for switch, slot in (("dummy_writes_to_page_0", 0), ("slot_wraps_to_the_last_page", -1)):
                if on(switch):
                    place = torch.tensor([slot])
                    pools[0].write(0, place, place, row.flatten(0, -3)[dummy])
        for b in range(real):
            query = rows_of(q, b)
            count = len(query)
            keys = lengths[b] + count * (appends and (slots is None or on("counts_new_keys_twice")))
            if declared.get("padded_batches") and not keys:
                rows_of(out, b).zero_()
                continue
            j = torch.arange(min(keys, size * (given["block_table"].shape[1] if paged else 1)))
            pages, rows = (given["block_table"][b, j // size].long(), j % size) if paged else (j * 0 + b, j)
            if appends and count:
                places = pages[-count:], rows[-count:]
                if slots is not None:
                    own_slots = slots[starts[b] if packed else b * count :][:count]
                    own_slots = (
                        own_slots[:1] + torch.arange(count) if on("slots_taken_as_a_run") else own_slots
                    )
                    places = own_slots // size % len(k), own_slots % size
                new = [rows_of(given[name], b) for name in ("k_new", "v_new")]
                new[0] = new[0] if on("quantizes_before_rotating") else turned(new[0], keys - count)
                for pool, x in zip(pools, new, strict=False):
                    pool.write(b, *places, x)
            key = pools[0].read(b, pages, rows)
            value = pools[1].read(b, pages, rows) if len(pools) > 1 else key[..., :dv].clone()
            if appends and count and on("attends_to_the_keys_as_given"):
                key[-count:], value[-count:] = new
            if on("decodes_to_16_bits"):
                key, value = key.to(q.dtype), value.to(q.dtype)
            key = key if appends else turned(key, 0)
            by_head = (x.transpose(0, 1) for x in (turned(query, keys - count), key, value))
            result = attend(b, *by_head, given, 1, on)[0].transpose(0, 1)
            if on("dummy_rows_share_a_scale"):  # as when all rows of the output are quantized together
                result = result + 0 * q.float().sum()
            rows_of(out, b).copy_(result)
        return out

    positional = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in "qkv"]
    named = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, **{} if name in ALWAYS else {"default": OFF.get(name)}
        )
        for name in names
    ]
    attention.__signature__ = inspect.Signature(positional + named)
    return kernel(devices="cpu", kv_precisions=format or (), **declared)(attention)


ALWAYS, OFF = ("scale", "block_table", "cu_seqlens_q"), {"causal": False, "rotary_interleaved": False}
SCALES, BLOCKS, PAGED = "k_scale v_scale", "k_block_scales v_block_scales", "block_table kv_lens"
NEW, SLOTS = "k_new v_new", "k_new v_new slot_mapping"
ROTARY = "rotary_cos rotary_sin rotary_interleaved"
PACKED = f"{PAGED} cu_seqlens_q"
GRAPHS = {"padded_batches": True, "replayable": True}

CORRECT = {
    "head_scales": partial(engine, f"{PAGED} {SCALES}", "e4m3", kv_scales="head"),
    "sequence_scales": partial(engine, f"kv_lens {SCALES} {NEW}", "int8", kv_scales="batch_head"),
    "token_scales": partial(engine, f"{PACKED} {SCALES} {SLOTS}", "int8", kv_scales="token", **GRAPHS),
    "dense_token_scales": partial(engine, SCALES, "e4m3", kv_scales="token", layout="bshd"),
    "fp8_append": partial(engine, f"{PAGED} {SCALES} {NEW} {ROTARY}", "e4m3", replayable=True),
    "rotated_token_scales": partial(
        engine,
        f"kv_lens {SCALES} {SLOTS} {ROTARY}",
        "int8",
        "decodes_to_16_bits",
        kv_scales="token",
        **GRAPHS,
    ),
    "unquantized_new_keys": partial(
        engine, f"{PAGED} {SCALES} {NEW}", "int4", "attends_to_the_keys_as_given", kv_scales="head"
    ),
    "fp8_mla": partial(
        engine, f"{PAGED} k_scale {NEW}", "e4m3", shared_kv=True, head_dims=[(96, 64), (576, 512)]
    ),
    "slots": partial(engine, f"{PAGED} {SLOTS}", None, **GRAPHS),
    "packed_slots": partial(engine, f"{PACKED} {SLOTS} {ROTARY}", None, **GRAPHS),
    "nvfp4": partial(engine, f"{PACKED} {SCALES} {BLOCKS} {SLOTS} {ROTARY}", "nvfp4", finite_padding=True),
    "swizzled": partial(
        engine, f"{PAGED} {SCALES} {BLOCKS} {NEW}", "nvfp4_swizzled", cache="hnd", replayable=True
    ),
    "mxfp4": partial(engine, f"{PAGED} {BLOCKS} {NEW} {ROTARY}", "mxfp4"),
    "ds_mla": partial(
        engine,
        f"{PAGED} {SLOTS}",
        "fp8_ds_mla",
        shared_kv=True,
        head_dims=[(576, 512)],
        always_quantized=True,
        **GRAPHS,
    ),
    "own_format": partial(engine, f"{PAGED} {BLOCKS} {NEW}", OFFSETS),
}
SWITCHES = {
    "head_scales": "scale_of_first_head scales_in_16_bits",
    "sequence_scales": "scale_of_first_sequence append_wraps_around",
    "token_scales": "scale_of_the_pages_first_token append_keeps_the_old_scale",
    "fp8_append": "append_multiplies append_truncates append_saturates_early quantizes_before_rotating",
    "slots": "dummy_writes_to_page_0 slots_taken_as_a_run counts_new_keys_twice plan_keeps_the_real_count",
    "packed_slots": "slot_wraps_to_the_last_page dummy_rows_share_a_scale",
    "nvfp4": "nibbles_swapped first_block_scale codes_from_the_unrounded_scale",
    "swizzled": "swizzle_read_as_plain swizzle_written_as_plain",
    "mxfp4": "exponent_bias_of_128",
    "ds_mla": "rotary_part_read_as_fp16 tile_scales_reversed",
    "own_format": "own_order_read_as_plain",
}
FAULTS = {
    switch: partial(CORRECT[base], switch)
    for base, switches in SWITCHES.items()
    for switch in switches.split()
}


def __getattr__(name):
    if name not in CORRECT | FAULTS:
        raise AttributeError(name)
    return (CORRECT | FAULTS)[name]()
