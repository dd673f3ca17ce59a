"""Which cases a kernel's claims admit."""

from fmha_harness.attention.precision.formats import FORMATS, Format, input_format
from fmha_harness.attention.precision.recipes import PER_TENSOR
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import masking
from fmha_harness.contract.claims import Claims

DEFAULT_PAGE_SIZE = 64


def needed_parameters(case: FmhaArgs) -> list[str]:
    mask = masking(case)
    needs = {
        "scale": case.scale_bmm1 is not None,
        "softcap": case.softcap,
        "alibi_slopes": case.alibi or case.alibi_non_causal,
        "causal": mask.causal,
        "window": mask.window,
        "chunk_size": mask.chunk_size,
        "mask": mask.pattern,
        "sinks": case.sinks,
        "q_scale": input_format(case.precision).bits == 8,
        "k_scale": is_quantized(case),
        "v_scale": is_quantized(case),
        "scale_block": is_quantized(case) and (case.quantizer or "").startswith(("blockwise", "mxfp8")),
        "dropout_p": case.dropout_p,
        "return_lse": case.save_softmax,
    }
    return [name for name, needed in needs.items() if needed]


def page_size(case: FmhaArgs, claims: Claims) -> int:
    return case.tokens_per_block or next(iter(claims.page_sizes), DEFAULT_PAGE_SIZE)


def is_paged(case: FmhaArgs, claims: Claims) -> bool:
    """A kernel that has only the paged layout runs every case in it."""
    return case.layout == "paged_kv" or claims.layouts == ("paged",)


def is_quantized(case: FmhaArgs) -> bool:
    return input_format(case.precision).bits == 8 or case.kv_precision is not None


def wide_format(case: FmhaArgs, claims: Claims) -> Format:
    """The format of the output, and of the values before any quantizing."""
    format = input_format(case.precision)
    return format if format.bits > 8 else FORMATS[case.output_precision or claims.output]


def precision_run(case: FmhaArgs, claims: Claims) -> str:
    """A kernel that accumulates in fp32 runs `fp16` cases too, and is held to its tighter bound."""
    if case.precision.startswith("e4m3"):
        return "e4m3"
    return "fp16_fp32" if case.precision == "fp16" and "fp16_fp32" in claims.precisions else case.precision


def refusal(case: FmhaArgs, claims: Claims) -> str | None:
    """Why the kernel does not claim this case, if it does not."""
    missing = [name for name in needed_parameters(case) if name not in claims.features]
    if missing == ["causal"] and not case.causal and not case.alibi and masking(case).window:
        missing = []  # a window that ends at the query is causal by itself
    dims = (case.head_dim, case.head_dim_v or case.head_dim)
    paged, page = is_paged(case, claims), page_size(case, claims)
    device = "cpu" if case.force_cpu else case.torch_device
    limits = (
        (precision_run(case, claims) not in claims.precisions, f"it does not declare {case.precision}"),
        (missing, f"it has no parameter named {next(iter(missing), '')}"),
        (paged and "paged" not in claims.layouts, "it does not declare the paged layout"),
        (paged and claims.page_sizes and page not in claims.page_sizes, f"it declares no page size {page}"),
        (claims.head_dims and dims not in claims.head_dims, "it declares other head sizes"),
        (
            device and claims.devices and device not in claims.devices,
            f"it does not declare the device {device}",
        ),
        (case.probe == "nan_query" and not claims.propagates_nan, "it does not declare propagates_nan"),
        (
            case.probe == "masked_nan" and not claims.ignores_masked_nan,
            "it does not declare ignores_masked_nan",
        ),
        (case.probe == "far" and claims.contiguous and not paged, "it takes only contiguous tensors"),
        (case.backward and not claims.differentiable, "it declares that it has no gradients"),
        (case.backward and is_quantized(case), "quantized inputs have no gradients"),
        (case.backward and paged, "a paged cache has no gradients"),
        (case.dropout_p and is_quantized(case), "the oracle has no dropout for quantized inputs"),
        (case.dropout_p and case.probe == "nan_query", "dropout may or may not remove a NaN weight"),
        *_quantized_limits(case, claims),
        (
            case.sage_block_q or case.sage_block_k or case.sage_block_v or case.skip_softmax_threshold,
            "the oracle has no approximate attention",
        ),
    )
    return next((reason for exceeded, reason in limits if exceeded), None)


def _quantized_limits(case: FmhaArgs, claims: Claims) -> list[tuple[object, str]]:
    stored, kv, quantizer = input_format(case.precision), case.kv_precision, case.quantizer or "current"
    output = wide_format(case, claims).name
    if not is_quantized(case):
        return [
            (
                case.output_precision not in (None, output),
                "only 8-bit inputs have an output type of their own",
            ),
            (case.quantizer, "a quantizer needs an 8-bit precision or a kv_precision"),
        ]
    layouts = {"paged"} if is_paged(case, claims) else set(claims.layouts) - {"paged"}
    scaled_layouts = {"bhsd", "thd"} if quantizer.startswith("hif8") else {"bhsd"}
    floats = ("hif8",) if quantizer.startswith("hif8") else ("e4m3", "e5m2")
    odd = case.head_dim % 2 or (case.head_dim_v or 0) % 2
    return [
        (kv and kv not in claims.kv_precisions, f"it does not declare kv_precisions={kv!r}"),
        (kv and stored.bits != 16, "a quantized KV cache goes with a 16-bit Q"),
        (kv == "int4" and odd, "int4 packs two values in a byte, so head sizes must be even"),
        (quantizer not in claims.quantizers, f"it does not declare the quantizer {quantizer}"),
        (
            quantizer not in PER_TENSOR and (kv or stored.name) not in floats,
            f"{quantizer} is for {floats[0]}",
        ),
        (
            quantizer not in PER_TENSOR and layouts - scaled_layouts,
            f"{quantizer} has no scales for its layout",
        ),
        (not kv and output != claims.output and "out" not in claims.features, f"it does not return {output}"),
        (case.probe in ("nan_query", "masked_nan"), "the NaN probes are for 16 and 32 bits"),
        (
            case.precision == "int8" and not 0 < (case.scale_softmax or 1) <= 127,
            "int8 weights would saturate",
        ),
    ]
