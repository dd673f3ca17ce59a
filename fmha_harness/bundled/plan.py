"""Says which sources make which file, and with what flags."""

import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from fmha_harness.bundled.steps import BuildStep
from fmha_harness.bundled.toolchain import Nvcc, Toolchain

CSRC = Path(__file__).resolve().parent.parent / "csrc"

_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra")
_X86_SETS = {"avx2": ("-mavx2", "-mfma", "-mf16c"), "avx512": ("-mavx512f", "-mfma", "-mf16c")}
# Code for one of these runs on every later GPU of the same major version. The rest compile the PTX.
_GPU_FAMILIES = (75, 80, 90, 100, 120)
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


class Planner:
    """Makes steps for one toolchain, with outputs in `cache`."""

    def __init__(self, toolchain: Toolchain, cache: Path) -> None:
        self._toolchain = toolchain
        self._cache = cache
        self._text_of = functools.cache(self._read_with_headers)

    def _read_with_headers(self, source: Path) -> str:
        text = source.read_text(encoding="utf-8")
        headers = (folder / name for name in _INCLUDE.findall(text) for folder in (source.parent, CSRC))
        whole = text + "".join(self._text_of(header) for header in headers if header.exists())
        return hashlib.sha256(whole.encode()).hexdigest()

    def _output(self, name: str, suffix: str, *inputs: str) -> Path:
        key = hashlib.sha256(repr((self._toolchain.macros, inputs)).encode()).hexdigest()
        return self._cache / f"{name}-{key[:16]}{suffix}"

    def compile(self, source: Path, *flags: str) -> BuildStep:
        tools = self._toolchain
        command = (*tools.cxx, *_FLAGS, *tools.flags, *flags, f"-I{CSRC}", "-c", str(source))
        output = self._output(source.stem, ".o", self._text_of(source), *command)
        return BuildStep(source.name, command, output, "Check CXX and CXXFLAGS.")

    def compile_cuda(self, source: Path, nvcc: Nvcc) -> BuildStep:
        families = [sm for sm in _GPU_FAMILIES if sm in nvcc.architectures] or [nvcc.architectures[0]]
        # The kernel uses nothing newer than sm80, so one PTX serves all later GPUs and is made only once.
        targets = [f"-gencode=arch=compute_{min(sm, 80)},code=sm_{sm}" for sm in families]
        targets.append("-gencode=arch=compute_80,code=compute_80")
        compiler = [word for word in self._toolchain.cxx if not word.startswith("-")][-1]  # past any ccache
        host = ("-ccbin", compiler, "-Xcompiler", "-fPIC,-fvisibility=hidden")
        command = (nvcc.path, "-std=c++17", "-O2", *host, *targets, f"-I{CSRC}", "-c", str(source))
        output = self._output(source.stem, ".o", self._text_of(source), nvcc.version, *command)
        return BuildStep(source.name, command, output, "Set FMHA_CUDA=0 to build for the CPU alone.")

    def link(self, name: str, objects: Sequence[BuildStep], *flags: str) -> BuildStep:
        tools = self._toolchain
        paths = (str(step.output) for step in objects)
        command = (*tools.cxx, *tools.flags, *paths, *flags, "-pthread")
        fix = "Check CXX and CXXFLAGS" + (", or set FMHA_CUDA=0." if tools.nvcc else ".")
        return BuildStep(name, command, self._output(name, "", *command), fix, tuple(objects))

    def cpu_kernel(self) -> list[BuildStep]:
        block = CSRC / "cpu/block.cpp"
        sets = {"portable": (), **(_X86_SETS if self._toolchain.defines("__x86_64__") else {})}
        others = [CSRC / "cpu/cpu.cpp", CSRC / "cpu/threads.cpp"]
        return [
            *(
                self.compile(block, f"-DFMHA_KERNEL={name}", "-ffp-contract=fast", *flags)
                for name, flags in sets.items()
            ),
            *(self.compile(source) for source in others),
        ]

    def entry_point(self) -> list[BuildStep]:
        return [self.compile(source) for source in sorted(CSRC.glob("kernel/*.cpp"))]

    def driver(self, program: str) -> list[BuildStep]:
        shared = [path for path in sorted(CSRC.glob("driver/*.cpp")) if not path.stem.endswith("_main")]
        return [self.compile(source) for source in (*shared, CSRC / f"driver/{program}_main.cpp")]


def plan(toolchain: Toolchain, cache: Path) -> list[BuildStep]:
    """The three link steps."""
    planner = Planner(toolchain, cache)
    libraries: tuple[str, ...] = ()
    if toolchain.nvcc:
        gpu = [planner.compile_cuda(source, toolchain.nvcc) for source in sorted(CSRC.glob("cuda/*.cu"))]
        libraries = (*toolchain.nvcc.library_flags, "-lcudart_static", "-ldl", "-lrt")
    else:
        gpu = [planner.compile(CSRC / "cuda/absent.cpp")]
    kernel = [*gpu, *planner.cpu_kernel(), *planner.entry_point()]  # the slowest first
    # A process may hold another CUDA runtime, such as torch's: ours must neither export nor borrow names.
    private = ("-Wl,--exclude-libs,ALL",) if toolchain.defines("__ELF__") else ()
    return [
        planner.link("fmha.exe", [*kernel, *planner.driver("fmha")], *libraries),
        planner.link("fmhca.exe", [*kernel, *planner.driver("fmhca")], *libraries),
        planner.link("libfmha.so", kernel, "-shared", *private, *libraries),
    ]
