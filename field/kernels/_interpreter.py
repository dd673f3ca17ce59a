"""Runs one file of a serving engine in Triton's interpreter, without the engine or its dependencies."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

os.environ["TRITON_INTERPRET"] = "1"

# These limits are the interpreter's, not the kernels': it gets bf16 wrong, and takes milliseconds for a tile.
DECLARED = {
    "precisions": ("fp32", "fp16_fp32"),
    "devices": "cpu",
    "differentiable": False,
    "batches": range(1, 4),
    "heads": range(1, 5),
    "key_lens": range(100),
}


def load(name, stubs):
    """Imports the module `name` but not its packages. `stubs` has the contents of other modules."""
    from triton.runtime import interpreter

    # A third of its time goes to overflow checks, whose answers it reads only when debugging.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    parts = name.split(".")
    root = Path(importlib.util.find_spec(parts[0]).origin).parent
    for depth in range(1, len(parts)):
        package = sys.modules[".".join(parts[:depth])] = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[1:depth]))]
    for stub, contents in stubs.items():
        vars(sys.modules.setdefault(stub, ModuleType(stub))).update(contents)
    return importlib.import_module(name)
