"""Which cases a kernel's claims admit."""

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.meaning import masking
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
        "dropout_p": case.dropout_p,
        "return_lse": case.save_softmax,
    }
    return [name for name, needed in needs.items() if needed]


def page_size(case: FmhaArgs, claims: Claims) -> int:
    return case.tokens_per_block or next(iter(claims.page_sizes), DEFAULT_PAGE_SIZE)


def is_paged(case: FmhaArgs, claims: Claims) -> bool:
    """A kernel that has only the paged layout runs every case in it."""
    return case.layout == "paged_kv" or claims.layouts == ("paged",)


def precision_run(case: FmhaArgs, claims: Claims) -> str:
    """A kernel that accumulates in fp32 runs `fp16` cases too, and is held to its tighter bound."""
    return "fp16_fp32" if case.precision == "fp16" and "fp16_fp32" in claims.precisions else case.precision


def refusal(case: FmhaArgs, claims: Claims) -> str | None:
    """Why the kernel does not claim this case, if it does not."""
    missing = [name for name in needed_parameters(case) if name not in claims.features]
    if missing == ["causal"] and not case.causal and not case.alibi and masking(case).window:
        missing = []  # a window that ends at the query is causal by itself
    dims = (case.head_dim, case.head_dim_v or case.head_dim)
    paged, page = is_paged(case, claims), page_size(case, claims)
    limits = (
        (missing, f"it has no parameter named {next(iter(missing), '')}"),
        (precision_run(case, claims) not in claims.precisions, f"it does not declare {case.precision}"),
        (paged and "paged" not in claims.layouts, "it does not declare the paged layout"),
        (paged and claims.page_sizes and page not in claims.page_sizes, f"it declares no page size {page}"),
        (claims.head_dims and dims not in claims.head_dims, "it declares other head sizes"),
        (case.force_cpu and claims.devices and "cpu" not in claims.devices, "it does not declare the CPU"),
        (case.probe == "nan_query" and not claims.propagates_nan, "it does not declare propagates_nan"),
        (
            case.probe == "masked_nan" and not claims.ignores_masked_nan,
            "it does not declare ignores_masked_nan",
        ),
        (case.probe == "far" and claims.contiguous and not paged, "it takes only contiguous tensors"),
        (case.backward and not claims.differentiable, "it declares that it has no gradients"),
        (case.output_precision, "the oracle has no separate output type for this precision"),
        (
            case.sage_block_q or case.sage_block_k or case.sage_block_v or case.skip_softmax_threshold,
            "the oracle has no approximate attention",
        ),
    )
    return next((reason for exceeded, reason in limits if exceeded), None)
