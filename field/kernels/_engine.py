"""Loads one file of a serving engine, without the engine or its dependencies."""

import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from fmha_harness.simulator.gpu import SimulatedGpu
from fmha_harness.simulator.model import simulated_device

DECLARED = {"precisions": ("fp32", "fp16_fp32", "bf16"), "allows": "tf32", "differentiable": False}
"""`tl.dot` takes fp32 as tf32, unless it is told otherwise."""


def load(name, stubs):
    """Imports the module `name` but not its packages. `stubs` has the contents of other modules."""
    parts = name.split(".")
    root = Path(PathFinder.find_spec(parts[0]).origin).parent
    for depth in range(1, len(parts)):
        package = sys.modules[".".join(parts[:depth])] = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[1:depth]))]
    for stub, contents in stubs.items():
        vars(sys.modules.setdefault(stub, ModuleType(stub))).update(contents)
    return importlib.import_module(name)


def simulate_a_gpu():
    """For the reproducers, which run without the harness."""
    SimulatedGpu(simulated_device(None))
