"""Both kernels, the driver and the flag parser under AddressSanitizer, UBSan and ThreadSanitizer."""

import re
import shutil
import subprocess

import extra_builds
import pytest
from program_runs import FEATURES, PRECISIONS, SHAPE, Run

from fmha_harness.bundled import CSRC

pytestmark = pytest.mark.toolchain

RACY = "-b 1 -h 2 -s 130 -d 24 -dv 40"  # several tasks for a block, several tiles, several output slices
BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted(CSRC.glob("cuda/*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), start=1)
    if re.search(r"__sync(threads|warp)\(", line)
]


@pytest.fixture(scope="module")
def wrapper():
    """Older sanitizer runtimes crash at random under the wide address randomisation of newer kernels."""
    fixed = ("setarch", "-R")
    works = shutil.which("setarch") and subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    return fixed if works else ()


def sanitized(sanitizer, flags, wrapper, **variables):
    options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    run = Run(extra_builds.standin_program(sanitizer), flags, wrapper, **options, **variables)
    run.err = re.sub(r".*ASan doesn't fully support makecontext.*\n", "", run.err)
    return run


def test_the_cuda_source_stays_in_bounds(wrapper):
    for n, feature in enumerate(FEATURES):
        sanitized("address", f"{SHAPE} -h 2 {PRECISIONS[n % 3]} {feature}", wrapper).assert_passed()


def test_the_cpu_kernel_stays_in_bounds(wrapper, isa):
    for n, feature in enumerate(FEATURES):
        sanitized("address", f"{SHAPE} -x-cpu {PRECISIONS[n % 6]} {feature}", wrapper).assert_passed()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-bf16 -causal-mask -paged-kv -use-attention-sinks -save-softmax -d 72",
        "-fp16-fp32 -custom-mask -x-alibi -x-window 20,none -s 70 -dv 130",
        "-x-cpu -s 400 -b 2 -save-softmax",
    ],
)
def test_there_is_no_race(wrapper, flags):
    sanitized("thread", f"{RACY} {flags}", wrapper, FMHA_THREADS="3").assert_passed()


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_missing_barrier_would_be_noticed(wrapper, barrier):
    run = sanitized("thread", RACY, wrapper, STANDIN_DROP_BARRIER=barrier)
    assert "ThreadSanitizer: data race" in run.err


@pytest.mark.parametrize("seed", [1, 2])
def test_the_flag_parser_keeps_its_properties(wrapper, seed):
    rounds = 4000
    run = Run(
        extra_builds.flag_properties_program(), f"{seed} {rounds}", wrapper, ASAN_OPTIONS="detect_leaks=0"
    )
    assert (run.status, run.err) == (0, ""), repr(run)
    assert 0.2 * rounds < int(run.out) < 0.8 * rounds, "both accepted and refused lines should be common"
