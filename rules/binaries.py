"""What the executables' command lines can't express, whatever the GPU."""

from functools import lru_cache

from fmha_harness import FmhaArgs, FmhcaArgs, Kernel, Skip, first_skip, rule, stock

_OURS = frozenset(flag for flag in FmhaArgs.table.flags if flag.startswith("-x-"))
_BUNDLED_NAMES = "alibi chunk-size cpu fp32 kv-lens mask probe q-lens recipe s-q seed window"
_FOR_BINARIES = frozenset(f"-x-{name}" for name in _BUNDLED_NAMES.split())
"""Our flags that can go to the bundled binary. Any other needs the oracle."""


@rule(kernels=["fmha.exe", "fmhca.exe"])
def matching_binary_rule(case: FmhaArgs | FmhcaArgs, kernel: Kernel) -> Skip | None:
    """Keeps cross attention from fmha.exe, and self attention from fmhca.exe."""
    wanted = "fmhca.exe" if isinstance(case, FmhcaArgs) else "fmha.exe"
    return first_skip((wanted not in kernel.names, f"this case is for {wanted}"))


@rule(kernels="*")
def oracle_only_rule(case: FmhaArgs | FmhcaArgs, kernel: Kernel) -> Skip | FmhaArgs | None:
    """Keeps from binaries what only our oracle can set up. A 16-bit recipe is just its precision."""
    if kernel.kind != "binary" or isinstance(case, FmhcaArgs):
        return None
    # A binary with a dialect of its own is skipped by what that dialect lists.
    if (kernel.nvidia or kernel.bundled) and _our_flags(case) - _FOR_BINARIES:
        return Skip("a binary's command line can't say this; name a Python kernel or a library")
    return case._replace(recipe=None) if case.recipe else None


@rule(kernels="*")
def binary_flags_rule(case: FmhaArgs | FmhcaArgs, kernel: Kernel) -> Skip | None:
    """Skips combinations that fmha.exe refuses, and our own -x- flags on NVIDIA's binary."""
    if kernel.kind != "binary" or not (kernel.nvidia or kernel.bundled):
        return None
    if isinstance(case, FmhcaArgs):
        return first_skip(
            (case.precision not in ("fp16", "int8", "e4m3"), "fmhca.exe has only fp16, int8 and e4m3"),
            (case.use_interleaved, "fmhca.exe has no interleaved layout"),
            (kernel.nvidia and _our_flags(case), "NVIDIA's binary has no -x- flags"),
        )
    mla = (case.head_dim, case.head_dim_v, case.layout) == (192, 128, "separate_q_k_v")
    return first_skip(
        (kernel.nvidia and _our_flags(case) - {"-x-recipe"}, "NVIDIA's binary has no -x- flags"),
        (
            case.seq_len_q is not None and case.layout == "packed_qkv",
            "-s-q needs another layout than packed QKV",
        ),
        (
            case.save_softmax and case.layout != "contiguous_q_kv" and not mla,
            "-save-softmax needs contiguous Q+KV, or separate Q, K and V with d/dv = 192/128",
        ),
    )


def checker_rule(case: FmhaArgs, kernel: Kernel) -> Skip | FmhaArgs | None:
    """Asks NVIDIA's binary only what its checker can answer, and skips a flag that it would ignore."""
    if not kernel.nvidia:
        return None
    if ignored := stock.ignored_flags(case):
        return Skip(f"NVIDIA's binary ignores {' and '.join(ignored.values())}")
    return stock.answerable(case) or Skip(str(stock.objection(case)))


@lru_cache(maxsize=4)
def _our_flags(case: FmhaArgs | FmhcaArgs) -> frozenset[str]:
    """Those that NVIDIA's binary lacks. A flag that is passed through unread is the user's own."""
    return _OURS.intersection(case.to_flags())
