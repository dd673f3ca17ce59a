"""Finds the function, or the library, that a kernel's name stands for."""

from __future__ import annotations

import ctypes
import gc
import importlib
import inspect
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.claims import UNDECLARED, add_declaration, as_declared, declaration_of
from fmha_harness.contract.signature import ForeignSignature
from fmha_harness.errors import HarnessError, SetupError, suggest
from fmha_harness.kernels.names import absolute, adapter_target, is_library
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.python.protocol import Loading
from fmha_harness.kernels.python.wrappers import SavedWrapper, UnreadKernel, saved_wrapper
from fmha_harness.kernels.worker.importing import Tolerate, import_file, import_module
from fmha_harness.kernels.worker.ownership import FRAMEWORKS

if TYPE_CHECKING:
    from fmha_harness.kernels.worker.kernel_gpu import KernelGpu
    from fmha_harness.oracle.subject import Subject

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_KERNEL_GPU = "fmha_harness.kernels.worker.kernel_gpu"
_NOT_THE_KERNELS = FRAMEWORKS | {"sympy", "fmha_harness"}
_EXTRAS = {
    "torch": "torch",
    "onnx": "onnxruntime",
    "onnxruntime": "onnxruntime",
    "jax": "jax",
    "triton": "triton",
    "flashinfer": "flashinfer",
}
"""The extra of ours that installs each optional module."""
_MSLK = (
    "install mslk from PyTorch's own index for your CUDA version, since the usual one has an empty package"
)
_FIXES = {
    **{
        name: f"install it, or reinstall fmha-harness with the extra [{extra}]"
        for name, extra in _EXTRAS.items()
    },
    # These are compiled against the installed torch, which an extra can't ask for.
    "flash_attn": "run `pip install flash-attn --no-build-isolation`",
    "flash_attn_interface": "build it from the `hopper` folder of the flash-attention repository",
    "flash_attn.cute": "run `pip install --pre flash-attn-4`",
    "xformers": f"run `pip install xformers`. From 0.0.36 its attention is in mslk: {_MSLK}",
    "mslk": f"xformers has its attention there, so {_MSLK}",
}


def load(name: str, base: Path, options: RunOptions | None = None) -> Subject:
    with loading(name):
        preload(oracle=True)
        from fmha_harness.oracle.subject import Subject
        from fmha_harness.oracle.tampering import TamperGuard

        if is_library(name):
            from fmha_harness.kernels.worker.library import LibrarySubject

            return LibrarySubject(absolute(name, base))
        guard = TamperGuard()
        with guard.around_kernel():
            function, gpu = load_function(name, base, options or RunOptions())
        return Subject(function, guard, gpu)


def load_function(name: str, base: Path, options: RunOptions) -> tuple[Callable[..., Any], KernelGpu]:
    """As the contract calls it. Raises UnreadKernel if it needs a wrapper that has not been written."""
    from fmha_harness.attention.own_formats import require_well_formed
    from fmha_harness.kernels.worker.own_checks import with_own_checks
    from fmha_harness.kernels.worker.paired import with_backward

    function, gpu = load_as_written(name, base, options)
    with gpu.running({}, FmhaArgs(), as_cuda=True):
        function = _for_the_contract(function, saved_wrapper(name, base), must_be_read=options.adapt)
    claims = declaration_of(function := with_backward(function)).claims
    require_well_formed(claims)
    gpu.provide_for(claims)
    return with_own_checks(function) if claims.own_checks else function, gpu


def load_as_written(name: str, base: Path, options: RunOptions) -> tuple[Callable[..., Any], KernelGpu]:
    from fmha_harness.kernels.worker.kernel_gpu import KernelGpu

    where = (adapter_target(name) or name).rpartition(":")[0]
    gpu = KernelGpu(options, is_adapter=where.startswith("fmha_harness.adapters."))

    def tolerate(package: str, error: Exception) -> None:
        if gpu.would_mend(error) or package.startswith("fmha_harness"):
            raise error
        gpu.warn(f"was loaded without the rest of {package}/__init__.py, which failed: {_explain(error)}")

    return gpu.load(lambda: find_function(name, base, tolerate), absolute(where, base)), gpu


def signature_text(function: Any) -> str:
    """The names of its parameters, or of its methods' parameters."""
    owner = getattr(function, "__self__", function)
    parts = [function, *(getattr(owner, name, None) for name in ("forward", "plan", "run"))]
    names: list[object] = []
    for part in filter(callable, parts):
        with suppress(TypeError, ValueError):
            names.append(list(inspect.signature(part).parameters))
    return ascii(names)


def _for_the_contract(function: Any, saved: SavedWrapper | None, *, must_be_read: bool) -> Any:
    declared = as_declared(function)
    try:
        claims = declaration_of(function).claims
        if claims.read_conventions or must_be_read:
            raise ForeignSignature("its conventions have not been read")
        if declared or not saved or saved.signature != signature_text(function):
            return function
    except ForeignSignature as error:
        if not saved or saved.signature != signature_text(function):
            raise UnreadKernel(str(error)) from None
    scope: dict[str, Any] = {"__name__": f"{__name__}.wrapper", "theirs": function}
    exec(compile(saved.source, "<wrapper>", "exec"), scope)
    add_declaration(scope["attention"], declared or UNDECLARED)
    return scope["attention"]


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Any failure is one SetupError that says where it happened."""
    try:
        yield
    except (KeyboardInterrupt, UnreadKernel):
        raise
    except BaseException as error:
        raise SetupError(f"the kernel {name} can't be loaded: {_explain(error)}") from None


@contextmanager
def announcing_imports(announce: Callable[[Loading], None]) -> Iterator[None]:
    """Around the kernel's import. A framework's modules take seconds, so each starts the clock anew."""
    loader: tuple[int, int] | None = (os.getpid(), threading.get_ident())

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        is_loading = event == "import" and loader == (os.getpid(), threading.get_ident())
        if is_loading and arguments[0].partition(".")[0] in _NOT_THE_KERNELS:
            announce(Loading())

    announce(Loading())
    sys.addaudithook(audit)  # which can't be removed
    try:
        yield
    finally:
        loader = None
    announce(Loading(imported=True))


def limit_spinning() -> None:
    """Has OpenMP's threads spin for some microseconds between the oracle's many small steps, and then sleep.

    Its default, of milliseconds, costs tenfold on a busy machine. With no spin, a third goes to waking them.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def preload(*, oracle: bool) -> None:
    """A quarter of the import's time would go to the garbage collector, searching objects that never die."""
    limit_spinning()
    if "torch" in sys.modules or not gc.isenabled():
        importlib.import_module(_KERNEL_GPU)
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # or glibc unmaps each tensor that is freed
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 128 << 20)
    gc.disable()
    try:
        importlib.import_module("torch")
        importlib.import_module(_KERNEL_GPU)
        if oracle:
            importlib.import_module("fmha_harness.kernels.worker.execute")
        gc.freeze()
    finally:
        gc.enable()


def find_function(
    name: str, base: Path, tolerate: Tolerate = lambda package, error: None
) -> Callable[..., Any]:
    target = adapter_target(name) or name
    where, _, attribute = target.rpartition(":")
    if where.endswith(".py"):
        module = import_file(absolute(where, base), base, tolerate)
    else:
        sys.path.insert(0, str(base))
        sys.path.append(str(base / "src"))
        module = import_module(where, tolerate)
    try:
        function = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        public = [n for n, value in vars(module).items() if _is_own_function(value, module) and n[0] != "_"]
        fix = suggest(attribute, public) if public else "it defines no function"
        raise HarnessError(f"{where} has no {attribute!r}; {fix}") from None
    if not callable(function):
        raise HarnessError(f"{attribute} is not a function; name one that takes q, k and v")
    return function


def _is_own_function(value: object, module: ModuleType) -> bool:
    return callable(value) and getattr(getattr(value, "__self__", value), "__module__", "") == module.__name__


def _explain(error: BaseException) -> str:
    if isinstance(error, HarnessError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in _FIXES:
        return f"{error.name} is missing; {_FIXES[error.name]}"
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
    ours = (str(Path(__file__).parent), str(Path(__file__).parents[2] / "simulator"))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((*ours, "<"))
        and not re.search("importlib|contextlib", frame.filename)
    ]
    place = f"{frames[0].filename}:{frames[0].lineno}: " if frames else ""
    return f"{place}{type(error).__name__}: {' '.join(str(error).split())[:300]}"
