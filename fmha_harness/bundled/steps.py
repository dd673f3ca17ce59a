"""Runs compile and link commands, in parallel, and only those whose output is missing."""

import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fmha_harness.errors import SetupError


@dataclass(frozen=True)
class BuildStep:
    """One command. Its output is named after a hash of all that goes into it, so it is never stale."""

    name: str
    command: tuple[str, ...]  # without -o
    output: Path
    fix: str
    needs: tuple["BuildStep", ...] = ()


def _run(step: BuildStep, cache: Path) -> None:
    draft = step.output.with_name(f"draft-{os.getpid()}-{step.output.name}")
    done = subprocess.run(
        (*step.command, "-o", str(draft)),
        env={**os.environ, "TMPDIR": str(cache)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode != 0:
        draft.unlink(missing_ok=True)
        transcript = cache / f"{step.name}.log"
        transcript.write_text(f"{' '.join(step.command)}\n{done.stdout}")
        lines = done.stdout.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line.lower()), lines[0])
        raise SetupError(f"Building {step.name} failed: {cause}\nAll of it is in {transcript}. {step.fix}")
    draft.replace(step.output)


def run_steps(steps: Sequence[BuildStep], cache: Path) -> None:
    """Run what the steps need, then the steps, each once."""
    missing = [step for step in dict.fromkeys(steps) if not step.output.exists()]
    if not missing:
        return
    run_steps([need for step in missing for need in step.needs], cache)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool = ThreadPoolExecutor(cpus)
    try:
        for job in [pool.submit(_run, step, cache) for step in missing]:
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)
