"""Gives a function a name that a worker can load, so that even a closure or a lambda is a kernel."""

import hashlib
import inspect
import keyword
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fmha_harness.errors import HarnessError

_LOADER = '''"""A kernel that fmha-harness was given as a function."""

import pickle
import sys
from pathlib import Path

sys.path[:] = {path!a}
_function, _attributes = pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes())
getattr(_function, "__dict__", {{}}).update(_attributes)
{name} = _function
'''


class SavedFunctions:
    """Temporary copies of functions. Only one that a failure's reproducer names outlives `close`."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._unneeded: dict[str, Path] = {}

    def save(self, function: Callable[..., Any]) -> str:
        """Returns `FOLDER/MODULE_saved.py:FUNCTION`, with the function's own names, for rules to match."""
        name = _identifier(getattr(function, "__name__", ""), "attention")
        module = _identifier(str(getattr(function, "__module__", "")).rpartition(".")[2], "kernel")
        pickled = _pickled(function, name)
        loader = _LOADER.format(path=[str(Path(entry).absolute()) for entry in sys.path], name=name).encode()
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="fmha-harness-"))
        file = self._folder / hashlib.sha256(pickled + loader).hexdigest()[:12] / f"{module}_saved.py"
        if not file.exists():
            self._unneeded[f"{file}:{name}"] = file.parent
            file.parent.mkdir(parents=True, exist_ok=True)
            file.with_suffix(".pickle").write_bytes(pickled)
            file.write_bytes(loader)
        return f"{file}:{name}"

    def keep(self, kernel: str) -> None:
        """Takes the name of any kernel that has failed."""
        self._unneeded.pop(kernel, None)

    def close(self) -> None:
        while self._unneeded:
            shutil.rmtree(self._unneeded.popitem()[1], ignore_errors=True)
        if self._folder:
            with suppress(OSError):  # it holds a copy that is kept
                self._folder.rmdir()
                self._folder = None


def _pickled(function: Callable[..., Any], name: str) -> bytes:
    import cloudpickle

    # A module's function is pickled as its name, which would lose a later `kernel(...)(function)`.
    attributes = vars(function) if inspect.isfunction(function) else {}
    module = inspect.getmodule(function)
    by_value = module is not None and not _can_be_imported(module.__name__)
    try:
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        pickled: bytes = cloudpickle.dumps((function, attributes))
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise HarnessError(
            f"{name} can't be sent to the process that runs it ({type(error).__name__}: {error}). "
            "Make that object inside the function, or put the kernel in a file and pass 'file.py:function'"
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return pickled


def _can_be_imported(module: str) -> bool:
    """Not so a test file under pytest's `--import-mode=importlib`."""
    return any(finder.find_spec(module.partition(".")[0], None) for finder in sys.meta_path)


def _identifier(name: str, otherwise: str) -> str:
    usable = name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")
    return name if usable else otherwise
