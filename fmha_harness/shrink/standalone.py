"""Shows a fault in an attention kernel. It needs torch, numpy and whatever the kernel imports.

    python repro.py [FOLDER]

FOLDER holds the kernel's source; by default it is the copy in kernel/. The exit code is 0 only if the
kernel is right. case.json describes the calls. tensors.npz holds their arguments, each within the memory
around it, which is NaN; and the expected results, from a float64 reference, with the error that rounding
allows in each element. The files in _checker/ call the kernel and compare its result.
"""

import faulthandler
import functools
import importlib
import importlib.util
import inspect
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmha_harness.calling import KernelRaised, running_kernel
from fmha_harness.oracle.comparison import Allowed, Output, comparisons

HERE = Path(__file__).resolve().parent


def load_kernel(source: str, attribute: str) -> Any:
    folder = Path(sys.argv[1]).absolute() if len(sys.argv) > 1 else HERE / "kernel"
    if not folder.is_dir() or (source.endswith(".py") and not (folder / source).is_file()):
        sys.exit(f"{folder} does not hold {source}; name the folder of the kernel's source")
    sys.path[:0] = [str(folder), str(HERE / "kernel")]
    module = import_file(folder / source) if source.endswith(".py") else importlib.import_module(source)
    return functools.reduce(getattr, attribute.split("."), module)


def import_file(path: Path) -> ModuleType:
    """As a real module: compilers such as Triton and torch.compile look a function's module up by name."""
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "_kernel"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def spelt_for(
    kernel: Callable[..., Any], arguments: dict[str, Any], synonyms: dict[str, list[str]]
) -> dict[str, Any]:
    """A mended kernel may call `softmax_scale` what the faulty one called `scale`."""
    own = inspect.signature(kernel).parameters
    return {
        next((spelling for spelling in (name, *synonyms.get(name, ())) if spelling in own), name): value
        for name, value in arguments.items()
    }


def differences(out: Any, lse: Any, call: dict[str, Any], stored: Callable[[str], Tensor]) -> Iterator[str]:
    is_checked, shape = stored("is_checked"), stored("allowed.out").shape
    if not isinstance(out, Tensor) or out.shape != shape:
        yield f"out should be a tensor of shape {list(shape)}"
        return
    places = {"output": is_checked.nonzero()}
    if call["returns_lse"]:
        swap = (
            [*range(is_checked.dim() - 2), -1, -2] if call["lse_is_transposed"] else range(is_checked.dim())
        )
        places["LSE"], lse_shape = places["output"][:, list(swap)], [shape[:-1][axis] for axis in swap]
        if not isinstance(lse, Tensor) or list(lse.shape) != lse_shape:
            yield f"lse should be a tensor of shape {lse_shape}"
            return
        lse = lse.detach().cpu()[tuple(places["LSE"].T)]
    allowed = Allowed(*(stored(f"allowed.{field.name}")[is_checked] for field in fields(Allowed)))
    found = Output(out.detach().cpu()[is_checked], lse)
    for compared in comparisons(found, allowed) if is_checked.any() else ():
        if compared.margin > 1:
            row, channel = at = divmod(int(compared.ratio.argmax()), compared.ratio.shape[1])
            index = places[compared.what][row].tolist()
            name = f"lse{index}" if compared.what == "LSE" else f"out{[*index, channel]}"
            value, wanted, limit = compared.found[at], compared.wanted[at], compared.limit[at]
            yield (
                f"{int((compared.ratio > 1).sum())} of {compared.ratio.numel()} elements are wrong; "
                f"{name} is {value:.6g}, but should be {wanted:.6g} +- {limit:.2g}"
            )


def faults(
    kernel: Callable[..., Any], call: dict[str, Any], arrays: Mapping[str, Any], device: str
) -> Iterator[str]:
    def stored(name: str) -> Tensor:
        return torch.from_numpy(arrays[f"{call['name']}.{name}"])

    def view(memory: Tensor, name: str) -> Tensor:
        form = call["tensors"][name]
        typed = memory.view(getattr(torch, form["dtype"]))
        return typed.as_strided(form["shape"], form["strides"], form["offset"])

    memory = {name: stored(name).to(device, copy=True) for name in call["tensors"]}
    given = {name: view(memory[name], name) for name in memory}
    options = {name: tuple(v) if isinstance(v, list) else v for name, v in call["options"].items()}
    qkv = [given.pop(name) for name in "qkv"]
    results = []
    for turn in ("", "on a second call, "):
        print("calling the kernel", flush=True)
        with running_kernel(torch.device(device)):
            result = kernel(*qkv, **spelt_for(kernel, given | options, call["synonyms"]))
        if call["returns_lse"] and not (isinstance(result, tuple | list) and len(result) == 2):
            yield "with return_lse the kernel should return (out, lse)"
            return
        out, lse = result if call["returns_lse"] else (result, None)
        out = given.get(call["out"], out)
        if isinstance(out, Tensor) and (str(out.dtype), out.device.type) != (call["dtype"], device):
            yield f"out is {out.dtype} on {out.device.type}, but should be {call['dtype']} on {device}"
            return
        if found := list(differences(out, lse, call, stored)):
            yield from (f"{turn}{difference}" for difference in found)
            return
        results.append(out.detach().clone().nan_to_num())
        if buffer := call["out"]:
            given[buffer].copy_(view(stored(buffer), buffer))
        for name in memory:
            if not torch.equal(memory[name].cpu(), stored(name)):
                yield f"the kernel wrote {'outside of' if name == buffer else 'to its input'} {name}"
                return
    if call["deterministic"] and not torch.equal(*results):
        yield "two identical calls gave different outputs"


def main() -> int:
    faulthandler.enable()
    case = json.loads((HERE / "case.json").read_text())
    print(f"{case['id']}, with the inputs of the probe {case['probe']}")
    kernel = load_kernel(case["source"], case["function"])
    if not torch.get_device_module(case["device"]).is_available():
        sys.exit(f"this needs {case['device']}, which torch does not find here; use a machine that has it")
    try:
        with np.load(HERE / "tensors.npz", allow_pickle=False) as arrays:
            found = [f for call in case["calls"] for f in faults(kernel, call, arrays, case["device"])]
    except Exception as raised:
        error = raised.__cause__ if isinstance(raised, KernelRaised) else raised
        traceback.print_exception(error)
        print(f"RAISED: {type(error).__name__}: {' '.join(str(error).split())}")
        return 1
    print(*(f"WRONG: {fault}" for fault in found) if found else ["The kernel is right."], sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
