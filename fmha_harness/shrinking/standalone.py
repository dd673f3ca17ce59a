"""Shows a fault in an attention kernel. It needs torch, numpy and whatever the kernel imports.

    python repro.py [FOLDER]

FOLDER holds the kernel's source; by default it is the copy in kernel/. The exit code is 0 only if the
kernel is right. case.json describes the calls. tensors.npz holds their arguments, each within the memory
around it, which is NaN; and the expected results, from a float64 reference, with the error that rounding
allows in each element.
"""

import faulthandler
import functools
import importlib
import json
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

HERE = Path(__file__).resolve().parent


def load_kernel(source: str, attribute: str) -> Callable[..., Any]:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else HERE / "kernel"
    sys.path[:0] = [str(folder), str(HERE / "kernel")]
    is_file = source.endswith(".py")
    names = runpy.run_path(str(folder / source)) if is_file else vars(importlib.import_module(source))
    first, *rest = attribute.split(".")
    found = names[first] if first in names else names["__getattr__"](first)
    function: Callable[..., Any] = functools.reduce(getattr, rest, found)
    return function


def differences(what: str, found: Any, wanted: Tensor, bound: Tensor) -> Iterator[str]:
    if not isinstance(found, Tensor) or found.shape != wanted.shape:
        yield f"{what} should be a tensor of shape {list(wanted.shape)}"
        return
    found = found.detach().cpu().double()
    alike = (found == wanted) | (found.isnan() & wanted.isnan()) | bound.isinf()
    excess = ((found - wanted).abs() / bound).nan_to_num(nan=torch.inf).masked_fill(alike, 0)
    if wrong := int((excess > 1).sum()):
        at = tuple(int(i) for i in np.unravel_index(int(excess.argmax()), excess.shape))
        yield (
            f"{wrong} of {found.numel()} elements are wrong; {what}{list(at)} is {found[at]:.6g}, "
            f"but should be {wanted[at]:.6g} +- {bound[at]:.2g}"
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

    memory = {name: stored(name).to(device) for name in call["tensors"]}
    given = {name: view(memory[name], name) for name in memory}
    options = {name: tuple(v) if isinstance(v, list) else v for name, v in call["options"].items()}
    qkv = [given.pop(name) for name in "qkv"]
    results = []
    for turn in ("", "on a second call, "):
        print("calling the kernel", flush=True)
        result = kernel(*qkv, **given, **options)
        out, lse = result if options.get("return_lse") else (result, None)
        out = given.get("out", out)
        found = list(differences(f"{turn}out", out, stored("expected"), stored("bound")))
        if options.get("return_lse"):
            found += differences(f"{turn}lse", lse, stored("expected_lse"), stored("lse_bound"))
        if found:
            yield from found
            return
        results.append(out.detach().clone().nan_to_num())
        if "out" in given:
            given["out"].copy_(view(stored("out"), "out"))
        for name in memory:
            if not torch.equal(memory[name].cpu(), stored(name)):
                yield f"the kernel wrote {'outside of' if name == 'out' else 'to its input'} {name}"
                return
    if call["deterministic"] and not torch.equal(*results):
        yield "two identical calls gave different outputs"


def main() -> int:
    faulthandler.enable()
    case = json.loads((HERE / "case.json").read_text())
    print(f"{case['id']}, with the inputs of the probe {case['probe']}")
    kernel = load_kernel(case["source"], case["function"])
    if case["device"] == "cpu":
        torch.use_deterministic_algorithms(True, warn_only=True)  # so that torch.empty holds NaN
    with np.load(HERE / "tensors.npz", allow_pickle=False) as arrays:
        found = [fault for call in case["calls"] for fault in faults(kernel, call, arrays, case["device"])]
    print(*(f"WRONG: {fault}" for fault in found) if found else ["The kernel is right."], sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
