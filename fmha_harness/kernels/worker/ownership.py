"""Tells the kernel's own code from Python's, from a framework's and from ours."""

import sys
from collections.abc import Mapping
from typing import Any

FRAMEWORKS = frozenset({"torch", "torchgen", "functorch", "numpy", "triton", "jax", "jaxlib", "onnxruntime"})
"""Kernels are written in these. They are too large to read, and are known by what pip installed."""
_HARNESS = __name__.partition(".")[0]
_LEFT_OUT = FRAMEWORKS | {_HARNESS, "ml_dtypes", "onnx", "sympy", "typing_extensions", "msgspec"}


def is_python(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or module.startswith("namedtuple_")


def is_kernels(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the kernel's own code. An adapter is a kernel."""
    module = str(namespace.get("__name__", ""))
    if module.startswith(f"{_HARNESS}.adapters."):
        return True
    return not is_python(module) and module.partition(".")[0] not in _LEFT_OUT
