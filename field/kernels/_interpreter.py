"""Runs one file of a serving engine in Triton's interpreter, without the engine or its dependencies."""

import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

import ml_dtypes
import numpy as np

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton.runtime import interpreter

# The search sizes an interpreted kernel's cases by its least tile.
DECLARED = {"precisions": ("fp32", "fp16_fp32", "bf16"), "devices": "cpu", "differentiable": False}


def _compute_in_bfloat16():
    """The interpreter holds bf16 as uint16, and so does integer arithmetic on its bits."""
    plain_type, plain_sum = interpreter._get_np_dtype, interpreter.ReduceOps.sum
    numpy_types = {"bf16": np.dtype(ml_dtypes.bfloat16)}
    memory = interpreter._interpreter  # compiled, and knows only NumPy's own types
    plain_load, plain_store = memory.load, memory.store

    def numpy_type(dtype):
        if (name := dtype.scalar.name) not in numpy_types:
            numpy_types[name] = plain_type(dtype)
        return numpy_types[name]

    def cast(self, source, dtype):
        return interpreter.TensorHandle(source.data.astype(numpy_type(dtype)), dtype.scalar)

    def load_bits(pointers, mask, other, dtype):
        bits = np.dtype(f"u{dtype.itemsize}")
        return plain_load(pointers, mask, other.astype(dtype).view(bits), bits).view(dtype)

    def store_bits(pointers, values, mask):
        plain_store(pointers, values.view(f"u{values.itemsize}"), mask)

    def wide_sum(self, terms):
        """As NumPy sums fp16. A GPU rounds after each addition, in an order of its own."""
        if terms.dtype != tl.bfloat16:
            return plain_sum(self, terms)
        total = np.sum(terms.handle.data.astype(np.float32), self.axis, keepdims=self.keep_dims)
        return self.to_tensor(total, terms.dtype)

    interpreter._get_np_dtype, interpreter.ReduceOps.sum = numpy_type, wide_sum
    interpreter.InterpreterBuilder.cast_impl = cast
    memory.load, memory.store = load_bits, store_bits


def _spare_idle_work():
    """It checks for overflow but reads the answer only when debugging, and patches `tl` anew at each call."""
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    interpreter._LangPatchScope.restore = lambda self: None
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)


def _remember_types():
    """Each operation builds and validates the types of its operands again, at more than its own cost."""
    build_type, build_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block_type(self, element_ty, shape):
        key = (element_ty.name, *map(int, shape))
        if key not in types:
            build_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor


_compute_in_bfloat16()
_spare_idle_work()
_remember_types()


def load(name, stubs):
    """Imports the module `name` but not its packages. `stubs` has the contents of other modules."""
    parts = name.split(".")
    root = Path(importlib.util.find_spec(parts[0]).origin).parent
    for depth in range(1, len(parts)):
        package = sys.modules[".".join(parts[:depth])] = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[1:depth]))]
    for stub, contents in stubs.items():
        vars(sys.modules.setdefault(stub, ModuleType(stub))).update(contents)
    return importlib.import_module(name)
