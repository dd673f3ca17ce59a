"""Libraries that a kernel calls are no part of its dispatch path, and a broken profiler is reported."""

GOOD = """
def good(q, k, v):
    return ((q.double() @ k.double().mT * q.shape[3] ** -0.5).softmax(-1) @ v.double()).to(q.dtype)
"""
# torch's profiler, as it would report these GPU kernels. Each is linked to the operator that launched it.
ON_A_GPU = """
import torch
from types import SimpleNamespace as Record
from good import good

LAUNCHES = {
    2: [("aten::bmm", "any_gemm_64x64"), (None, "attend<64>")],
    3: [("aten::bmm", "any_gemm_128x8"), (None, "attend<64>")],
    4: [("aten::bmm", "x"), (None, "attend<64>"), (None, "nvjet_tst_64x8"), (None, "void cub::Scan<1>")],
    5: [("aten::bmm", "x"), (None, "attend<128>")],
    6: [("aten::_flash_attention_forward", "void pytorch_flash::flash_fwd_kernel<1>")],
    7: [("aten::_flash_attention_forward", "void pytorch_flash::flash_fwd_splitkv_kernel<1>")],
}
length = []

def event(name, device, number, link):
    values = dict(name=name, device_type=Record(name=device), start_ns=10 * number, duration_ns=1)
    values |= dict(correlation_id=number, linked_correlation_id=link)
    return Record(**{key: lambda value=value: value for key, value in values.items()})

def events():
    found = []
    for number, (operator, kernel) in enumerate(LAUNCHES[length[-1]], 1):
        found += [event(operator, "CPU", number, 0)] if operator else []
        found.append(event(kernel, "CUDA", 100 + number, number if operator else 0))
    return found

class Profile:
    kineto_results = Record(events=events)
    def __init__(self, **_): ...
    def __enter__(self): return self
    def __exit__(self, *_): ...

torch.autograd.profiler.profile = Profile

def attention(q, k, v):
    length.append(q.shape[2])
    return good(q, k, v)
"""


def run(project, lengths):
    project.write("good.py", GOOD)
    cases = f"[FmhaArgs(s, s, probe='noise') for s in {lengths}]"
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep({cases})")
    project.pytest("test_it.py", "--fmha-kernel=mine.py:attention").assert_outcomes(passed=len(lengths))
    return project.cases()


def paths(cases):
    found = [case["path"] for case in cases]
    return [found.index(path) for path in found]


def test_only_the_kernels_own_gpu_kernels_and_those_of_attention_part_paths(project):
    project.write("mine.py", ON_A_GPU)
    assert paths(run(project, [2, 3, 4, 5, 6, 7])) == [0, 0, 0, 3, 4, 5]


def test_the_branches_of_cutlass_and_what_it_compiles_are_not_the_kernels(project):
    project.write("cutlass/runtime.py", "def launch(size):\n    return 1 if size > 2 else 2")
    project.write("cutlass/base_dsl/compiler.py", "def _compile(function, size):\n    return function(size)")
    project.write(
        "mine.py",
        """
        from cutlass.base_dsl.compiler import _compile
        from cutlass.runtime import launch
        from good import good

        def attention(q, k, v):
            _compile(lambda size: 1 if size > 3 else 2, q.shape[2])
            launch(q.shape[2] if q.shape[2] < 5 else 0)
            return good(q, k, v)
        """,
    )
    assert paths(run(project, [2, 3, 4, 5])) == [0, 0, 0, 3]


def test_a_change_in_the_profilers_interface_is_reported(project):
    source = (
        "import torch\nfrom good import good as attention\ntorch.autograd.profiler.profile = lambda: None"
    )
    project.write("mine.py", source)
    [case] = run(project, [2])
    assert "could not be watched by torch's profiler (TypeError" in str(case["warnings"])
