"""CPUs other than this one."""

import platform

import extra_builds
import pytest
from program_runs import FEATURES, PRECISIONS, SHAPE, Run, fmha

pytestmark = pytest.mark.toolchain

# Emulators are slow, so each feature gets one precision in turn.
ROTATED = [f"{SHAPE} {PRECISIONS[n % len(PRECISIONS)]} {feature}" for n, feature in enumerate(FEATURES)]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_vector_width_of_avx512(precision):
    program = extra_builds.sixteen_lane_program()
    for feature in FEATURES:
        Run(program, f"{SHAPE} {precision} {feature}", FMHA_ISA="portable").assert_passed()


def test_aarch64(need):
    emulator = need("qemu-aarch64")
    program = extra_builds.cross_compiled_program(need("aarch64-linux-gnu-g++"))
    for flags in ROTATED:
        Run(program, flags, (emulator,), FMHA_ISA="").assert_passed()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="bin/ is not built for x86-64")
def test_an_x86_cpu_without_avx(need):
    """Also shows that no AVX instruction has leaked into code that every CPU runs."""
    old_cpu = (need("qemu-x86_64"), "-cpu", "Nehalem")
    for flags in ROTATED:
        run = fmha(flags, wrapper=old_cpu, FMHA_ISA="")
        run.assert_passed()
        assert run.fields["Device"].startswith("CPU (portable, ")
    refused = fmha(SHAPE, wrapper=old_cpu, FMHA_ISA="avx2")
    assert (refused.status, refused.err) == (
        255,
        "FMHA_ISA is avx2, but this CPU has only: portable. Aborting!\n",
    )
