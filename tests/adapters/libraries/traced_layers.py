"""What a transformers model really asks of attention, found by running it on tensors without memory."""

import importlib
import math
import re
from unittest.mock import patch

import torch
import transformers
from transformers.masking_utils import AttentionMaskInterface

TOKENS, FAR = 8, 1 << 18
_SKIPPED = re.compile(r"(?i).*(mlp|moe|moeblock|feedforward|ffn|mixer|deltanet|shortconv|recurrentblock)$")
_RETURNS_EXTRAS = re.compile("GptOss|OpenAIPrivacy|Llama4TextMoe")
_calls = []


def _mask(*, mask_function, **_):
    """It carries the keys that one row, far into a long sequence, may see."""
    zero, keys = torch.tensor(0), torch.arange(2 * FAR)
    mask = torch.zeros(1, 1, TOKENS, TOKENS, device="meta")
    try:
        mask.seen = mask_function(zero, zero, torch.tensor(FAR - 1), keys).expand(2 * FAR).nonzero()[:, 0]
    except (IndexError, RuntimeError):  # it looks a token up, as for packed sequences
        return None
    return mask


def _attend(module, q, k, v, attention_mask, *_, scaling=None, softcap=None, s_aux=None, **options):
    d, dv = q.shape[-1], v.shape[-1]
    layer = {"num_head": q.shape[1], "num_kv_heads": k.shape[1], "head_dim": d, "head_dim_v": dv != d and dv}
    layer["scale_bmm1"] = scaling and not math.isclose(scaling, d**-0.5) and round(scaling, 6)
    layer |= {"softcap": softcap, "sinks": s_aux is not None}
    if hasattr(mask := attention_mask, "seen"):
        left, right = FAR - 1 - int(mask.seen[0]), int(mask.seen[-1]) - FAR + 1
        layer |= {"causal": right == 0, "window": left < FAR - 1 and (left, right)}
    else:
        layer["causal"] = options.get("is_causal", getattr(module, "is_causal", None))
        layer["window"] = options.get("sliding_window") and (options["sliding_window"] - 1, 0)
    _calls.append({name: value for name, value in layer.items() if value})
    return q.new_empty(1, q.shape[2], q.shape[1], dv), None


transformers.AttentionInterface.register("traced", _attend)
AttentionMaskInterface.register("traced", _mask)


def _unchanged(*given, **named):
    return (*given, *named.values())[0]


def _with_extras(states):
    return states, None


def _model_class(config):
    """`AutoModel` lacks the text models of some multimodal ones."""
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    classes = (
        value for name, value in vars(module).items() if re.fullmatch(r"\w+(?<!PreTrained)Model", name)
    )
    return next(value for value in classes if getattr(value, "config_class", None) is type(config))


def traced_layers(config):
    """Each distinct call, in the terms of `model_settings`. A chunk shows as a window."""
    config._attn_implementation = "traced"
    with torch.device("meta"):
        model = _model_class(config)(config)
    for module in model.modules():
        if _SKIPPED.match(type(module).__name__):  # their routing reads values
            module.forward = _with_extras if _RETURNS_EXTRAS.match(type(module).__name__) else _unchanged
    _calls.clear()
    ones = torch.ones(1, TOKENS, dtype=torch.long, device="meta")
    truth = torch.Tensor.__bool__
    with patch.object(torch.Tensor, "__bool__", lambda tensor: not tensor.is_meta and truth(tensor)):
        model.eval()(input_ids=ones, attention_mask=ones, use_cache=False)
    return list({repr(call): call for call in _calls}.values())
