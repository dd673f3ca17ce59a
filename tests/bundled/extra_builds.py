"""Builds of the bundled kernel that only tests need. Each function returns the path of its file.

Outputs are named after their sources and flags, so one cache serves every run and every xdist worker.
It starts with the objects of `make setup`. In whatever is compiled here, warnings are errors.
"""

import dataclasses
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from fmha_harness.bundled import CSRC
from fmha_harness.bundled.plan import Planner
from fmha_harness.bundled.steps import run_steps
from fmha_harness.bundled.toolchain import Toolchain, find_toolchain

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
CACHE = ROOT / "build" / "test-kernels"
STANDIN = HERE / "standin"

SANITIZERS = {
    "address": ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    "thread": ("-fsanitize=thread",),
}


def _planner(*flags):
    toolchain = find_toolchain(cuda=False)
    return Planner(dataclasses.replace(toolchain, flags=(*toolchain.flags, *flags)), CACHE)


def _strict(step):
    """The flag changes no output, so it stays out of the names, which are then those of `make setup`."""
    return dataclasses.replace(
        step, command=(*step.command, "-Werror"), needs=tuple(map(_strict, step.needs))
    )


def _make(step, suffix=""):
    CACHE.mkdir(parents=True, exist_ok=True)
    step = dataclasses.replace(step, output=step.output.with_name(step.output.name + suffix))
    with (CACHE / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for built in (ROOT / "bin" / ".build").glob("*.o"):
            if not (CACHE / built.name).exists():
                shutil.copy(built, CACHE)
        run_steps([_strict(step)], CACHE)
    return step.output


def _host_kernel(planner):
    return [*planner.cpu_kernel(), *planner.entry_point(), planner.compile(CSRC / "cuda/absent.cpp")]


def _standin_gpu(planner, *grid_flags):
    # The planner follows only quoted includes, and the kernel includes these headers as <system> ones.
    headers = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(STANDIN.glob("*.h"))))
    as_cxx = (f"-I{STANDIN}", f"-DSTANDIN_HEADERS={headers.hexdigest()}", "-x", "c++")
    like_nvcc = ("-fno-strict-aliasing", "-Wno-unknown-pragmas")
    return [
        *(planner.compile(source, *as_cxx, *like_nvcc) for source in sorted(CSRC.glob("cuda/*.cu"))),
        planner.compile(STANDIN / "runtime.cpp"),
        planner.compile(STANDIN / "grid.cpp", *grid_flags),
    ]


@functools.cache
def standin_library():
    """The CUDA source on the host, as a library with the C entry point. It takes host memory."""
    planner = _planner()
    renamed = ("-Dfmha_supports=device_supports", "-Dfmha_forward=device_forward")
    objects = [
        *_standin_gpu(planner),
        *planner.cpu_kernel(),
        planner.compile(CSRC / "kernel/entry.cpp", *renamed),
        planner.compile(CSRC / "kernel/validate.cpp"),
        planner.compile(STANDIN / "host_entry.cpp"),
    ]
    return _make(planner.link("libfmha-standin", objects, "-shared"), ".so")


def _sanitized(sanitizer):
    return _planner("-O1", "-g1", *SANITIZERS[sanitizer]) if sanitizer else _planner()


@functools.cache
def standin_program(sanitizer=None):
    """An fmha.exe that finds the stand-in GPU. `sanitizer` is None, "address" or "thread"."""
    planner = _sanitized(sanitizer)
    grid_flags = {
        None: (),
        "address": ("-DSTANDIN_ADDRESS",),
        "thread": ("-DSTANDIN_THREAD", "-fno-sanitize=all"),
    }
    kernel = [*_standin_gpu(planner, *grid_flags[sanitizer]), *planner.cpu_kernel(), *planner.entry_point()]
    return _make(planner.link("fmha-standin", [*kernel, *planner.driver("fmha")]))


def _sixteen_lanes(planner):
    wide = planner.compile(CSRC / "cpu/block.cpp", "-DFMHA_KERNEL=portable", "-DFMHA_LANES=16", "-Wno-psabi")
    return [wide, *(step for step in _host_kernel(planner) if "-DFMHA_KERNEL=portable" not in step.command)]


@functools.cache
def sixteen_lane_library():
    """With FMHA_ISA=portable: the vectors and blocking of AVX-512, in instructions that every CPU has."""
    planner = _planner()
    return _make(planner.link("libfmha-16-lanes", _sixteen_lanes(planner), "-shared"), ".so")


@functools.cache
def sixteen_lane_program():
    planner = _planner()
    return _make(planner.link("fmha-16-lanes", [*_sixteen_lanes(planner), *planner.driver("fmha")]))


@functools.cache
def cross_compiled_program(compiler):
    """Static, so that an emulator needs no libraries of the other architecture."""
    macros = subprocess.check_output([compiler, "-x", "c++", "-dM", "-E", os.devnull], text=True)
    planner = Planner(Toolchain((compiler,), ("-Wno-psabi",), macros, None), CACHE)
    return _make(planner.link("fmha-cross", [*_host_kernel(planner), *planner.driver("fmha")], "-static"))


@functools.cache
def planted_program(name="fmha"):
    """An fmha.exe or fmhca.exe whose kernel has the fault that the variable PLANTED_FAULT names."""
    planner = _planner()
    objects = [planner.compile(HERE / "programs/planted_faults.cpp"), *_host_kernel(planner)]
    return _make(
        planner.link(f"{name}-planted", [*objects, *planner.driver(name)], "-Wl,--wrap=fmha_forward")
    )


@functools.cache
def flag_properties_program():
    """The property test of the flag parser, under AddressSanitizer and UBSan."""
    planner = _sanitized("address")
    sources = [CSRC / "driver/flags.cpp", CSRC / "driver/values.cpp", CSRC / "driver/problem.cpp"]
    sources += [CSRC / "driver/sample.cpp", HERE / "programs/flag_properties.cpp"]
    return _make(planner.link("flag-properties", [planner.compile(source) for source in sources]))


@functools.cache
def example_library(name):
    planner = _planner()
    return _make(planner.link(name, [planner.compile(ROOT / f"docs/examples/{name}.cpp")], "-shared"), ".so")


if __name__ == "__main__":
    print(standin_library())
