"""Builds the bundled kernel: fmha.exe, fmhca.exe and libfmha.so."""

import fcntl
from collections.abc import Callable
from pathlib import Path

from fmha_harness.bundled.ledger import Ledger
from fmha_harness.bundled.plan import CSRC, plan
from fmha_harness.bundled.steps import run_steps
from fmha_harness.bundled.toolchain import find_toolchain
from fmha_harness.errors import SetupError

__all__ = ["CSRC", "build"]


def build(bin_dir: Path, *, cuda: bool | None = None, log: Callable[[str], None] = print) -> None:
    """Bring the three files in `bin_dir` up to date, keeping any that another hand put there.

    With `cuda=None` the CUDA kernel is built if nvcc is found, unless FMHA_CUDA=0.
    """
    toolchain = find_toolchain(cuda)
    bin_dir = bin_dir.resolve()
    cache = bin_dir / ".build"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            ledger = Ledger(bin_dir)
            links = plan(toolchain, cache)
            stale = []
            for link in links:
                if ledger.is_foreign(link.name):
                    log(f"Kept {bin_dir / link.name}: this build did not make it. Delete it to get ours.")
                elif not ledger.is_current(link.name, link.output.name):
                    stale.append(link)
            if not stale:
                return
            kernels = "CPU and CUDA kernels" if toolchain.nvcc else "CPU kernel only"
            log(f"Building {', '.join(link.name for link in stale)} in {bin_dir} ({kernels})")
            if toolchain.nvcc:
                log("From scratch this takes a minute or two; FMHA_CUDA=0 leaves out the CUDA kernel.")
            run_steps(stale, cache)
            for link in stale:
                if not ledger.install(link.name, link.output):
                    log(f"Kept {bin_dir / link.name}: it was replaced during the build.")
            wanted = {step.output for link in links for step in link.needs}
            for unused in set(cache.glob("*.o")) - wanted:
                unused.unlink()
    except OSError as error:
        raise SetupError(f"Can't build in {bin_dir}: {error}. Choose a folder you can write to.") from None
