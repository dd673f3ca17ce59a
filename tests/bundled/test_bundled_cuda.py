"""The CUDA source with no GPU: compiled by nvcc, and run on the host stand-in."""

import re
import signal
import subprocess

import extra_builds
import pytest
from program_runs import FEATURES, GPU_PRECISIONS, SHAPE, Run

from fmha_harness.bundled import CSRC
from fmha_harness.bundled.toolchain import find_nvcc

pytestmark = pytest.mark.toolchain

TINY = "-b 2 -h 2 -s 70 -d 24"


def standin(flags, **variables):
    return Run(extra_builds.standin_program(), flags, **variables)


@pytest.mark.parametrize("sm", [75, 80])  # the build assembles sm80's PTX for all later GPUs
def test_it_compiles_to_tensor_core_instructions(sm, tmp_path):
    nvcc = find_nvcc()
    if not nvcc or sm not in nvcc.architectures:
        pytest.skip(f"there is no nvcc that builds for sm{sm}")
    strict = ["-std=c++17", "-Werror", "all-warnings", f"-I{CSRC}", f"-arch=sm_{sm}"]
    subprocess.run(
        [nvcc.path, *strict, "-cubin", "--keep", CSRC / "cuda/attention.cu"], cwd=tmp_path, check=True
    )
    assert (tmp_path / "attention.cubin").stat().st_size > 0
    kernels = (tmp_path / "attention.ptx").read_text().split(".entry ")[1:]
    assert len(kernels) == 6
    for kernel in kernels:
        is_bf16 = "bfloat16" in kernel.partition("(")[0]
        products = set(re.findall(r"wmma\.mma\.sync\.aligned\.row\.(\w+)\.m16n16k16\.([\w.]+)", kernel))
        types = "f32.bf16.bf16.f32" if is_bf16 else "f32.f32"
        assert products == (set() if is_bf16 and sm < 80 else {("col", types), ("row", types)})


@pytest.mark.parametrize("precision", GPU_PRECISIONS)
def test_every_feature_passes(precision):
    for feature in FEATURES:
        run = standin(f"{SHAPE} {precision} {feature}")
        run.assert_passed()
        assert (run.fields["Device"], run.fields["Arch.(sm)"]) == ("Stand-in GPU", "80")


def test_long_rows_pass_in_fp16_and_fail_with_no_tolerance():
    flags = "-b 1 -h 1 -s 32768 -s-q 16 -d 16 -contiguous-q-kv -save-softmax"
    standin(flags).assert_passed()
    standin(f"{flags} -epsilon 0").assert_failed()


@pytest.mark.parametrize(
    ("sm", "flags", "reason"),
    [
        ("70", "", "sm75"),
        ("75", "-bf16", "sm80"),
        ("90", "-e4m3", "only fp16"),
        ("90", "-int8", "only fp16"),
        ("90", "-x-fp32", "only fp16"),
        ("90", "-d 257", "up to 256"),
        ("90", "-dv 257", "up to 256"),
    ],
)
def test_what_the_gpu_lacks_runs_on_the_cpu_only_when_asked(sm, flags, reason):
    refused = standin(f"{TINY} {flags}", STANDIN_SM=sm)
    assert refused.status == -signal.SIGABRT
    assert re.fullmatch(f"Unsupported config: .*{reason}.*\n", refused.err)
    forced = standin(f"{TINY} {flags} -x-cpu", STANDIN_SM=sm)
    forced.assert_passed()
    assert forced.fields["Device"].startswith("CPU")


@pytest.mark.parametrize(("sm", "device"), [("0", "CPU"), ("75", "Stand-in GPU"), ("121", "Stand-in GPU")])
def test_the_device_line_says_what_ran(sm, device):
    run = standin(TINY, STANDIN_SM=sm)
    run.assert_passed()
    assert run.fields["Device"].startswith(device)
    assert run.fields["Arch.(sm)"] == sm


def test_every_cuda_call_is_checked():
    source = "".join(path.read_text() for path in CSRC.glob("cuda/*.cu"))
    calls = set(re.findall(r"\b(cuda[A-Z]\w+)\(", source))
    calls -= {"cudaFree", "cudaEventDestroy", "cudaGetErrorString", "cudaDriverGetVersion"}
    assert "cudaLaunchKernel" in calls
    for call in sorted(calls):
        run = standin(TINY, STANDIN_FAIL=call)
        text = "out of memory" if call == "cudaMalloc" else "a failure of the stand-in"
        assert (run.status, run.fields.get("Checks")) == (1, None), call
        assert re.fullmatch(rf"CUDA error \(\w+\.cu:\d+\): {text}\n", run.err), call
