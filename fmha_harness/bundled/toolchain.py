"""Finds the compilers."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from fmha_harness.errors import SetupError

_INSTALL = "Install g++ or clang++ (Debian and Ubuntu: apt install g++), or set CXX to one."


@dataclass(frozen=True)
class Nvcc:
    path: str
    version: str
    architectures: tuple[int, ...]
    library_flags: tuple[str, ...]  # where its runtime is


@dataclass(frozen=True)
class Toolchain:
    cxx: tuple[str, ...]
    flags: tuple[str, ...]
    macros: str  # all that the compiler predefines, which tells its version and its target
    nvcc: Nvcc | None

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros


def _words(variable: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(os.environ.get(variable, "")))
    except ValueError as error:
        raise SetupError(f"{variable} can't be split into words: {error}. Mend its quotes.") from None


def _ask(command: tuple[str, ...], fix: str) -> str:
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SetupError(f"Can't run {command[0]}: {error.strerror}. {fix}") from None
    if done.returncode != 0:
        said = done.stderr.strip().partition("\n")[0] or f"exit status {done.returncode}"
        raise SetupError(f"`{shlex.join(command)}` failed: {said}\n{fix}")
    return done.stdout + done.stderr


def _find_cxx() -> tuple[str, ...]:
    if named := _words("CXX"):
        return named
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return (name,)
    raise SetupError(f"No C++17 compiler was found. {_INSTALL}")


def find_nvcc() -> Nvcc | None:
    """NVCC if that is set, else the one on PATH, else the one in CUDA's usual folder."""
    usual = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin", "nvcc")
    path = os.environ.get("NVCC") or shutil.which("nvcc") or shutil.which(usual)
    if not path:
        return None
    fix = "Set NVCC to that of CUDA 11.4 or later, or set FMHA_CUDA=0 to build for the CPU alone."
    # nvcc looks for its toolkit beside the name it was called by, so a link to it would not do.
    path = os.path.realpath(shutil.which(path) or path)
    listed = (word.removeprefix("compute_") for word in _ask((path, "--list-gpu-arch"), fix).split())
    architectures = tuple(sorted(int(sm) for sm in listed if sm.isdigit() and int(sm) >= 75))
    if not architectures:
        raise SetupError(f"{path} builds for no GPU from sm75 on. {fix}")
    # Only nvcc knows where its runtime is: it may be a wrapper script, and every packaging differs.
    recipe = _ask((path, "--dryrun", "-x", "cu", "-c", os.devnull), fix)
    folders = [folder for folder in re.findall(r'"-L([^"]+)"', recipe) if not folder.endswith("stubs")]
    folders += [str(Path(top, "lib")) for top in re.findall(r"^#\$ TOP=(.+)", recipe, re.MULTILINE)]
    flags = tuple(f"-L{folder}" for folder in dict.fromkeys(folders))
    return Nvcc(path, _ask((path, "--version"), fix), architectures, flags)


def find_toolchain(cuda: bool | None) -> Toolchain:
    cxx, flags = _find_cxx(), _words("CXXFLAGS")
    fix = f"Check CXXFLAGS. {_INSTALL}" if flags else _INSTALL
    macros = _ask((*cxx, "-std=c++17", *flags, "-x", "c++", "-dM", "-E", "-"), fix)
    if "#define __cpp_structured_bindings " not in macros:
        raise SetupError(f"{cxx[0]} is not a C++17 compiler. {_INSTALL}")
    wanted = os.environ.get("FMHA_CUDA") != "0" if cuda is None else cuda
    nvcc = find_nvcc() if wanted else None
    if cuda and not nvcc:
        raise SetupError("The CUDA kernel needs nvcc, which was not found. Put it on PATH, or set NVCC.")
    return Toolchain(cxx, flags, "".join(sorted(macros.splitlines(keepends=True))), nvcc)
