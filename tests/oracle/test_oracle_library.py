"""The bundled library, the CUDA source under its host stand-in, and the docs' example, under the oracle."""

import subprocess
import sys
from pathlib import Path

import pytest
from in_process import tier

from fmha_harness.cases.geometry import flops
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.kernels.worker.library import LibrarySubject

ROOT = Path(__file__).parents[2]


def assert_passes(library, turn, step, least):
    subject = LibrarySubject(library)
    small = (
        case
        for case in tier("smoke", subject.claims)
        if flops(case) < 2e7 and case.batch * case.num_head <= 16
    )
    cases = [case for case in small if not subject.refusal(case)][turn::step]
    answers = {case.id: execute(subject, case.to_flags()) for case in cases}
    assert {name: answer for name, answer in answers.items() if answer.code or answer.outcome} == {}
    assert len(cases) >= least
    return subject.claims


@pytest.mark.slow
def test_the_bundled_library_in_every_precision():
    claims = assert_passes(ROOT / "bin/libfmha.so", 0, 8, 20)
    assert {"fp16_fp32", "bf16"} <= set(claims.precisions)


@pytest.mark.slow
def test_a_library_serves_the_sweeps_and_is_named_as_the_bundled_one(project):
    project.use_bundled_kernel()
    result = project.pytest(
        "-m", "smoke", "--fmha-kernel=bin/libfmha.so", "-k", "e4m3 or int8 or paged or skv77"
    )
    assert result.ret == 0
    result.stdout.fnmatch_lines(["fmha kernel: bin/libfmha.so (the bundled kernel*"])
    assert {"e4m3", "int8", "fp16"} <= {
        c["id"].split("-")[0] for c in project.cases() if c["outcome"] == "passed"
    }


@pytest.mark.toolchain
def test_the_cuda_source_on_the_host():
    builder = [sys.executable, ROOT / "tests/bundled/extra_builds.py"]
    library = subprocess.run(builder, capture_output=True, text=True, check=True).stdout.split()[-1]
    claims = assert_passes(Path(library), 1, 4, 30)
    assert set(claims.precisions) == {"fp16", "fp16_fp32", "bf16"}


@pytest.mark.toolchain
def test_the_docs_example_passes_and_a_broken_copy_fails(project):
    [example] = (ROOT / "docs/examples").glob("*.cpp")
    project.write("broken.cpp", example.read_text().replace("p.scale", "1.01f * p.scale"))
    for source, name in ((example, "good.so"), ("broken.cpp", "broken.so")):
        flags = ["-O2", "-shared", "-fPIC", f"-I{ROOT}/fmha_harness/csrc"]
        subprocess.run(["c++", *flags, source, "-o", name], check=True)
    assert_passes(project.path / "good.so", 0, 2, 5)
    assert project.cli("check", "./broken.so", "-x").returncode == 1
