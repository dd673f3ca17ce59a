"""Precision recipes: NeMo's ten, with its field names, and HiFloat8. No torch here.

NeMo leaves attention in 16 bits under all of them. Giving it the recipe's quantizer is our extension.
The NVIDIA GPUs that have each follow Transformer Engine's limits for its linear layers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fmha_harness.attention.formats import FORMATS
from fmha_harness.attention.parts import Fields
from fmha_harness.errors import CaseError, suggest

Case = TypeVar("Case", bound=Fields)

PER_TENSOR = ("current", "delayed")
QUANTIZERS = (*PER_TENSOR, *{name: None for format in FORMATS.values() for name in format.quantizers})
_QUANTIZER_OF = {"tensorwise": "current"}


@dataclass(frozen=True)
class Recipe:
    name: str
    precision: str
    params_dtype: str
    pipeline_dtype: str
    grad_reduce_in_fp32: bool
    autocast_enabled: bool = False
    fp8: str | None = None
    fp8_recipe: str | None = None
    fp8_param_gather: bool = False
    fp8_margin: int = 0
    fp8_amax_history_len: int = 1
    fp8_amax_compute_algo: str = "most_recent"
    fp8_wgrad: bool = True
    fp8_dot_product_attention: bool = False
    fp8_multi_head_attention: bool = False
    reuse_grad_buf_for_mxfp8_param_ag: bool = False
    first_last_layers_bf16: bool = False
    num_layers_at_start_in_bf16: int = 0
    num_layers_at_end_in_bf16: int = 0

    @property
    def half(self) -> str:
        """The 16-bit format."""
        return "bf16" if self.params_dtype == "bfloat16" else "fp16"

    @property
    def formats(self) -> tuple[str, ...]:
        """The 8-bit formats of the forward and the backward pass, if any."""
        return {"hybrid": ("e4m3", "e5m2"), "hif8": ("hif8", "hif8")}.get(self.fp8 or "", ())

    @property
    def quantizer(self) -> str | None:
        return _QUANTIZER_OF.get(self.fp8_recipe or "", self.fp8_recipe)


_BF16 = Recipe("bf16_mixed", "bf16-mixed", "bfloat16", "bfloat16", grad_reduce_in_fp32=True)
_FP16 = Recipe("fp16_mixed", "16-mixed", "float16", "float16", grad_reduce_in_fp32=False)
_EIGHT_BIT: dict[str, dict[str, Any]] = {
    "fp8": {"fp8_recipe": "delayed", "fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"},
    "mxfp8": {"fp8_recipe": "mxfp8", "reuse_grad_buf_for_mxfp8_param_ag": True},
    "fp8_current_scaling": {
        "fp8_recipe": "tensorwise",
        "first_last_layers_bf16": True,
        "num_layers_at_start_in_bf16": 1,
        "num_layers_at_end_in_bf16": 1,
    },
    "fp8_subchannel_scaling": {"fp8_recipe": "blockwise", "fp8_param_gather": False},
}

RECIPES = {
    recipe.name: recipe
    for recipe in (
        _BF16,
        _FP16,
        *(
            replace(
                base,
                name=f"{base.half}_with_{kind}_mixed",
                fp8="hybrid",
                **{"fp8_param_gather": True, **more},
            )
            for base in (_BF16, _FP16)
            for kind, more in _EIGHT_BIT.items()
        ),
        replace(_BF16, name="hif8", fp8="hif8", fp8_recipe="hif8"),
    )
}


def find_recipe(name: str) -> Recipe:
    """In any letter case, with dashes or underscores."""
    key = name.strip().lower().replace("-", "_").replace("hifloat8", "hif8")
    if key not in RECIPES:
        raise CaseError(f"recipe={name[:80]!r} is not known; {suggest(name, RECIPES)}")
    return RECIPES[key]


def with_recipe(case: Case) -> Case:
    """The case with the types and the quantizer that its recipe picks. They replace its own."""
    if case.recipe is None:
        return case
    recipe = find_recipe(case.recipe)
    plain = "bf16" if recipe.half == "bf16" else "fp16_fp32"
    return case._replace(
        recipe=recipe.name,
        precision=recipe.formats[0] if recipe.formats else plain,
        output_precision=recipe.half if recipe.formats else None,
        quantizer=recipe.quantizer,
    )
