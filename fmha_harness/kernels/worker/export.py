"""Writes a failing case's tensors and the kernel's source, for the script in shrink/standalone.py."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.calling import KernelRaised
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.diagnosis.diagnose import is_modelled
from fmha_harness.diagnosis.observation import run
from fmha_harness.errors import SetupError
from fmha_harness.kernels.names import absolute, adapter_target
from fmha_harness.kernels.python.wrappers import saved_wrapper
from fmha_harness.kernels.worker.importing import place_of
from fmha_harness.kernels.worker.kernel_copy import copy_kernel, loaded_file, write_entry
from fmha_harness.oracle.comparison import Allowed
from fmha_harness.oracle.examine import probes_for
from fmha_harness.oracle.expected import Expected, expect
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.inputs import Inputs, draw_inputs
from fmha_harness.oracle.layouts import pack
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import Subject, intercepted
from fmha_harness.oracle.trial import Trial
from fmha_harness.oracle.verify import rows_to_check, telling_rows

_MOST_BYTES = 256 << 20


def export(subject: Subject, case: FmhaArgs, name: str, base: Path, folder: Path) -> None:
    """Each probe is written before it is tried, so that even a crash leaves the inputs that caused it."""
    if not is_modelled(case) or case.kv_precision:
        raise SetupError("only forward attention in 16 or 32 bits, without dropout, can be exported")
    problem = subject.problem(case)
    if (
        case.dummies
        or any(map(callable, problem.arguments.values()))
        or any(f.overrides("verify") or f.expects_error or f.key == "k_new" for f in problem.features)
    ):
        raise SetupError(
            "a script can't hold functions as arguments, or check a cache or a promise; use the reproducer"
        )
    source, _, function = (adapter_target(name) or name).rpartition(":")
    file = absolute(source, base) if source.endswith(".py") else None
    root, module = place_of(file) if file else (base, source)
    copy = partial(copy_kernel, file or loaded_file(source), root, folder / "kernel")
    wrapper = saved_wrapper(name, base) if subject.claims.read_conventions else None
    if wrapper or (file and root != file.parent):
        source, function = write_entry(folder / "kernel", module, function, wrapper.source if wrapper else "")
    copy()

    device = "cuda" if subject.is_simulated_cuda(case) else problem.device.type

    def write(trial: Trial, inputs: Inputs, rows: list[Tensor]) -> None:
        expected = (expect(problem, *part, None) for part in zip(inputs.batches, rows, strict=True))
        calls, arrays = _calls(subject, problem, trial, list(expected))
        described = {"id": case.id, "probe": inputs.probe.name, "device": device, "calls": calls}
        described |= {"source": Path(source).name, "function": function, "torch": torch.__version__}
        (folder / "case.json").write_text(json.dumps(described, indent=1) + "\n")
        np.savez_compressed(folder / "tensors.npz", **arrays)

    for probe in probes_for(problem):
        inputs = draw_inputs(problem, probe)
        trial, rows = Trial(subject, problem, inputs), rows_to_check(problem, inputs)
        write(trial, inputs, rows)
        try:
            trial.check(Evidence(), repeat=True)
        except KernelRaised:
            break
        except Fault:  # the wrong rows need not be among the sampled ones
            if outputs := run(subject, problem, inputs):
                rows = [
                    telling_rows(problem, *part) for part in zip(inputs.batches, outputs, rows, strict=True)
                ]
                write(Trial(subject, problem, inputs), inputs, rows)
            break
    copy()  # the calls may have imported more


def _calls(
    subject: Subject, problem: Problem, trial: Trial, expected: list[Expected]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    arguments: list[dict[str, Any]] = []
    with intercepted(subject, lambda q, k, v, **rest: arguments.append({"q": q, "k": k, "v": v} | rest)):
        for call in trial.calls:
            trial.launch(call)
    size = sum(v.untyped_storage().nbytes() for a in arguments for v in a.values() if isinstance(v, Tensor))
    if size > _MOST_BYTES:
        raise SetupError(f"its tensors take {size >> 20} MiB, and the limit is {_MOST_BYTES >> 20}")
    arrays: dict[str, Any] = {}
    calls, answers = [], iter(expected)
    for number, (given, call) in enumerate(zip(arguments, trial.calls, strict=True)):
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        stored = {name: _memory(tensor) for name, tensor in tensors.items()}
        stored |= _results(problem, [(next(answers), batch.q.shape[2]) for batch in call.batches])
        arrays |= {f"call{number}.{name}": tensor.cpu().numpy() for name, tensor in stored.items()}
        calls.append(
            {
                "name": f"call{number}",
                "options": {name: value for name, value in given.items() if name not in tensors},
                "tensors": {name: _form(tensor) for name, tensor in tensors.items()},
                "out": subject.spellings.get("out") if "out" in call.features else None,
                "returns_lse": bool(call.features.get("return_lse")),
                "lse_is_transposed": problem.q_layout != "bhsd",
                "synonyms": _synonyms(subject, call.features, given),
                "dtype": str(problem.arithmetic.output.dtype),
                "deterministic": problem.claims.deterministic,
            }
        )
    return calls, arrays


def _synonyms(subject: Subject, features: dict[str, Any], given: dict[str, Any]) -> dict[str, list[str]]:
    """The other names under which a kernel would get the same value. A mended one may use them."""
    return {
        own: [name, *PARAMETERS[name].spellings]
        for name, own in subject.spellings.items()
        if own in given and name in PARAMETERS and given[own] is features.get(name, PARAMETERS[name].off)
    }


def _memory(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _form(tensor: Tensor) -> dict[str, Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {
        "dtype": dtype,
        "shape": tensor.shape,
        "strides": tensor.stride(),
        "offset": tensor.storage_offset(),
    }


def _results(problem: Problem, parts: list[tuple[Expected, int]]) -> dict[str, Tensor]:
    """The fields of `Allowed`, and which rows they cover, all in the layout of the kernel's output."""

    def in_layout(of_rows: Callable[[Expected], Tensor]) -> Tensor:
        tensors = []
        for wanted, queries in parts:
            some = of_rows(wanted)
            tensors.append(some.new_zeros((*some.shape[:2], queries, some.shape[3])))
            tensors[-1][:, :, wanted.rows] = some
        return pack(tensors, problem.q_layout)

    results = {f"allowed.{field.name}": in_layout(attrgetter(field.name)) for field in fields(Allowed)}
    least_keys = 1 if problem.claims.declares("empty_rows") else 0
    return results | {"is_checked": in_layout(lambda wanted: wanted.keys_seen >= least_keys)[..., 0]}
