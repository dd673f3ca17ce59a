"""What a parameter's name suggests. A name only says what to try first; experiments decide."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from fmha_harness.attention.features import PARAMETERS


@dataclass(frozen=True)
class Slot:
    """One of the function's parameters, or an attribute that it reads from one, as in `module.training`."""

    name: str
    required: bool = True
    default: str | None = None
    """As code, if it is plain data."""
    kind: str | None = None
    by_position: bool = False
    by_keyword: bool = False
    guessed: bool = False
    """It is not declared, but `**kwargs` may take it."""
    role: str | None = None
    """Where the other parameters' names settle it."""


class ParameterRole(NamedTuple):
    pattern: str
    values: tuple[str, ...] = ()
    """Code for plain attention, the likeliest first. `glossary.py` defines the names in it."""


_TENSOR = r"(_(states?|layer|tensor|input|in|cache|pages|buffer|pool|data|packed))?"
_Q, _K = r"(q|qo|query|queries)", r"(k|kv|key|keys|context|ctx|cache)"
_LEN = r"(seq_?)?len(gth)?"
_COUNT = r"(n|num)_?"
KEY_MASK = r"(src_)?((k|kv|keys?)_(pad(ding)?_)?|pad(ding)?_)mask"
BUFFER, LSE_BUFFER = "buffer", "lse_buffer"


def _of_cache(name: str, pattern: str) -> dict[str, ParameterRole]:
    """Where every entry of a scale is alike, a tensor of any of its usual shapes does for plain attention."""
    shapes = ("(kv_heads,)", "(batch, kv_heads)", "k.shape[:-1]")
    filled = [f"torch.full({shape}, {name}_scale, device=q.device)" for shape in shapes]
    return {
        f"{name}_scale": ParameterRole(
            rf"{pattern}(_cache)?_(de)?scales?(_cache)?|descale_{name}", ("None", f"{name}_scale", *filled)
        ),
        f"{name}_block_scales": ParameterRole(
            rf"{pattern}(_cache)?_(block_scales?|sf|scale_factors?)", ("None",)
        ),
        f"{name}_new": ParameterRole(
            rf"{pattern}s?_?(new|cur|append)|(new|cur|append)_{pattern}s?", (f"{name}_rows", f"{name}_tokens")
        ),
    }


ROLES = {
    "q": ParameterRole(rf"(x?q|quer(y|ies)){_TENSOR}"),
    "k": ParameterRole(rf"(paged_|cache_)?(x?k|keys?){_TENSOR}"),
    "v": ParameterRole(rf"(paged_|cache_)?(x?v|values?){_TENSOR}"),
    "kv": ParameterRole(rf"(paged_|packed_|fused_)?(kv|key_value){_TENSOR}|cache"),
    "qkv": ParameterRole(rf"(packed_|fused_)?qkv{_TENSOR}"),
    "out": ParameterRole(r"(attn_)?(o|out|output|dst|result)(_(buf|buffer|tensor))?", (BUFFER, "None")),
    "return_lse": ParameterRole(
        r"(return|need|with|compute|output|save|store|want|get)s?_\w*(lse|log_?sum_?exp|log_?norm|stats|residuals)\w*"
        r"|return_attn_probs",
        ("False",),
    ),
    "lse": ParameterRole(r"\w*(lse|log_?sum_?exp)\w*", (LSE_BUFFER, "None", "False")),
    **_of_cache("k", r"(k|key)"),
    **_of_cache("v", r"(v|value)"),
    "slot_mapping": ParameterRole(r"slot_mapping|slots|(out_)?cache_loc", ("slot_mapping", "None")),
    "factor": ParameterRole(r"[qo]_(de)?scale|descale_[qo]|(out|output|kv)_scale", ("None", "1.0", "ones")),
    "scale": ParameterRole(
        r"(sm_|softmax_|attn_|attention_|qk_|logits?_)?scal(e|ing)(_(factor|value|qk))?", ("scale",)
    ),
    "scale in base 2": ParameterRole(
        r"\w*(scale\w*log_?2|log_?2\w*scale)\w*", ("scale * math.log2(math.e)",)
    ),
    "causal": ParameterRole(r"(is_|use_|apply_)?causal(_mask(ing)?)?", ("causal", "None")),
    "window right": ParameterRole(
        r"\w*(window\w*right|right\w*window)\w*|right(_context)?", ("-1", "None", "queries")
    ),
    "window": ParameterRole(
        r"\w*window\w*|left(_context)?|swa|look_?back|band_?width",
        ("None", "(-1, -1)", "-1", "0", "(None, None)", "queries + keys"),
    ),
    "mask": ParameterRole(
        rf"(attn_|attention_|custom_|bool_|additive_)?mask|{KEY_MASK}",
        ("None", "no_bias", "all_visible", "all_keys", "~all_keys"),
    ),
    "dropout_p": ParameterRole(r"(attn_|attention_)?(p_)?drop(out)?(_(p|prob|rate))?", ("0.0",)),
    "training": ParameterRole(r"(is_)?train(ing)?", ("False",)),
    "interpret": ParameterRole(r"interpret", ("q.device.type == 'cpu'",)),
    "grouping": ParameterRole(r"(enable|use|is)_gqa", ("heads != kv_heads",)),
    "group": ParameterRole(
        rf"{_COUNT}(rep|(kv_|key_value_)?groups|quer(y|ies)_per_kv)|(kv_|gqa_)?group(s|_size|_num)",
        ("heads // kv_heads", "kv_heads"),
    ),
    "kv_heads": ParameterRole(
        rf"({_COUNT})?(kv|k|key_value)_heads?|({_COUNT})?h(eads?)?_?kv?", ("kv_heads",)
    ),
    "heads": ParameterRole(rf"({_COUNT})?((q|qo|query|attention)_)?heads?(_q|_num)?", ("heads",)),
    "dim": ParameterRole(r"(qk?_)?head_?(dim|size)(_qk?)?|d_(head|k|qk)|dim_head", ("dim",)),
    "value dim": ParameterRole(r"v_head_?(dim|size)|head_?(dim|size)_vo?|d_?v|v_dim", ("v.shape[-1]",)),
    "width": ParameterRole(r"d|dim|(embed|hidden|model)_(dim|size)|d_model|n_embd", ("dim", "heads * dim")),
    "type": ParameterRole(r"(q_)?(dtype|data_type)", ("q.dtype",)),
    "kv type": ParameterRole(r"kv_(dtype|data_type)", ("k.dtype",)),
    "device": ParameterRole(r"device", ("q.device",)),
    "workspace": ParameterRole(r"\w*workspace\w*", ("q.new_zeros(128 << 20, dtype=torch.uint8)", "None")),
    "batch": ParameterRole(rf"batch(_size)?|bsz|{_COUNT}seqs", ("batch",)),
    "page_size": ParameterRole(r"page_size|(page_|kv_)?block_size", ("page_size", "64")),
    "last_page": ParameterRole(r"\w*last_(page|block)_len\w*", ("last_page_lens",)),
    "page_indices": ParameterRole(r"(paged_)?(kv_|page_|kv_page_)?indices", ("page_indices", "block_table")),
    "cu_seqlens_q": ParameterRole(
        rf"cu_\w*_{_Q}|cu_{_Q}_\w*|\w*{_Q}_(indptr|offsets|start_loc)|cu_seq_?lens?|(seq_)?offsets",
        ("cu_seqlens_q",),
    ),
    "page_indptr": ParameterRole(r"(paged_)?(kv_|page_|kv_page_)?indptr", ("page_indptr", "cu_seqlens_kv")),
    "cu_seqlens_kv": ParameterRole(rf"cu_\w*_{_K}|cu_{_K}_\w*|{_K}_offsets", ("cu_seqlens_kv", "None")),
    "starts": ParameterRole(r"\w*start_loc|\w*starts", ("cu_seqlens_q[:-1]", "cu_seqlens_kv[:-1]")),
    "block_table": ParameterRole(r"(block|page)_tables?|req_to_tokens?(_ind\w+)?", ("block_table", "None")),
    "table rows": ParameterRole(
        r"(b_)?req_(idx|ind\w+|pool_indices)|(cache_)?batch_(idx|indices)",
        ("torch.arange(batch, dtype=torch.int32, device=q.device)", "None"),
    ),
    "queries": ParameterRole(rf"max_({_LEN}_?{_Q}|{_Q}_?{_LEN})|max_q", ("queries",)),
    "keys": ParameterRole(rf"max_\w*{_LEN}\w*|max_[sk]|n_ctx", ("keys", "queries")),
    "q_lens": ParameterRole(rf"{_Q}_{_LEN}s?|{_LEN}s?_?{_Q}", ("q_lens", "queries")),
    "kv_lens": ParameterRole(rf"(b_)?({_K}_)?{_LEN}s?(_?{_K})?", ("kv_lens", "keys")),
    "offset": ParameterRole(
        rf"{_Q}_(offset|start|pos)|start_(pos|q)|(b_)?(past|prefix|prompt_cache)_{_LEN}s?|causal_offset",
        (
            "keys - queries",
            "torch.tensor([keys - queries], dtype=torch.int32, device=q.device)",
            "kv_lens - q_lens",
        ),
    ),
    "layout": ParameterRole(r"\w*(layout|format)", ("'bhsd'", "'bshd'", "'thd'", "'NHD'", "'HND'")),
    "cache type": ParameterRole(r"\w*cache_dtype", ("'auto' if k.dtype == q.dtype else 'fp8'",)),
    "tuning": ParameterRole(
        r"(\w+_)?(block|tile|warp|stage|split|partition)s?(_(size|[mnqkd]|kv))*|b[rcmnqk]",
        ("64", "1", "None"),
    ),
}
_OWNER = r"self|module|mod|layer|ctx"


@cache
def role_of(slot: Slot) -> str | None:
    """A key of `ROLES`, a parameter of the contract, or `owner`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", slot.name.rpartition(".")[2]).lower().strip("_")
    if slot.role:
        return slot.role
    if slot.required and re.fullmatch(_OWNER, name):
        return "owner"
    if role := next((role for role, (pattern, _) in ROLES.items() if re.fullmatch(pattern, name)), None):
        return role
    for parameter in PARAMETERS.values():
        if name in (parameter.name, *parameter.spellings):
            return parameter.name
    for parameter in PARAMETERS.values():
        stems = parameter.name.split("_") if parameter.axes == "h" else [parameter.name.replace("_", "")]
        fits = slot.kind in ((None, "tensor") if parameter.axes else (None, "int", "float"))
        if (
            fits
            and parameter.name not in ROLES
            and any(s.rstrip("s") in name.replace("_", "") for s in stems)
        ):
            return parameter.name
    return None
