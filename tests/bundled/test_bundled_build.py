"""fmha_harness.bundled, with a compiler that only hashes what it is given."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fmha_harness.bundled import CSRC, build
from fmha_harness.errors import SetupError

NAMES = ("fmha.exe", "fmhca.exe", "libfmha.so")
COMPILER = """#!/bin/sh
case "$*" in *-dM*) echo '#define __cpp_structured_bindings 201606L'; exit;; esac
case "$*" in *-DBROKEN*) echo 'In file included from a.h'; echo 'a.h:1: error: it is broken'; exit 1;; esac
echo "$*" >> "$0.calls"
for last; do :; done
echo "$*" | cksum > "$last"
"""


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    path = tmp_path / "compiler"
    path.write_text(COMPILER)
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))
    monkeypatch.setenv("FMHA_CUDA", "0")
    monkeypatch.delenv("CXXFLAGS", raising=False)

    def calls_since_last_asked():
        record = tmp_path / "compiler.calls"
        calls = record.read_text().splitlines() if record.exists() else []
        record.write_text("")
        return calls

    return calls_since_last_asked


@pytest.fixture
def bin_dir(tmp_path):
    return tmp_path / "a folder" / "bin"


def logged_build(bin_dir, **options):
    lines = []
    build(bin_dir, log=lines.append, **options)
    return "\n".join(lines)


def contents(bin_dir):
    return [(bin_dir / name).read_bytes() for name in NAMES]


def test_a_second_build_does_nothing(compiler, bin_dir):
    assert "CPU kernel only" in logged_build(bin_dir)
    assert compiler()
    assert (logged_build(bin_dir), compiler()) == ("", [])


def test_a_deleted_file_is_only_linked_again(compiler, bin_dir):
    logged_build(bin_dir)
    compiler()
    (bin_dir / "fmhca.exe").unlink()
    logged_build(bin_dir)
    assert len(compiler()) == 1
    assert (bin_dir / "fmhca.exe").exists()


def test_a_changed_header_rebuilds_what_includes_it(compiler, bin_dir, tmp_path, monkeypatch):
    sources = shutil.copytree(CSRC, tmp_path / "csrc")
    monkeypatch.setattr(sys.modules["fmha_harness.bundled.plan"], "CSRC", sources)
    logged_build(bin_dir)
    compiler()
    objects = len(list(bin_dir.glob(".build/*.o")))
    with (sources / "cpu/simd.h").open("a") as header:
        header.write("// changed\n")
    logged_build(bin_dir)
    compiled = [call for call in compiler() if " -c " in call]
    assert len(compiled) == 1
    assert "cpu/block.cpp" in compiled[0]
    assert len(list(bin_dir.glob(".build/*.o"))) == objects


def test_new_flags_replace_our_files_but_not_a_replaced_one(compiler, bin_dir, monkeypatch):
    logged_build(bin_dir)
    (bin_dir / "fmha.exe").write_bytes(b"theirs")
    before = contents(bin_dir)
    monkeypatch.setenv("CXXFLAGS", "-DNEW")
    assert f"Kept {bin_dir / 'fmha.exe'}" in logged_build(bin_dir)
    assert [old == new for old, new in zip(before, contents(bin_dir), strict=True)] == [True, False, False]


def test_foreign_files_and_links_are_kept(compiler, bin_dir):
    bin_dir.mkdir(parents=True)
    (bin_dir / "fmha.exe").write_bytes(b"theirs")
    (bin_dir / "fmhca.exe").symlink_to("not-built-yet")
    assert logged_build(bin_dir).count("Kept") == 2
    assert (bin_dir / "fmha.exe").read_bytes() == b"theirs"
    assert os.readlink(bin_dir / "fmhca.exe") == "not-built-yet"
    assert (bin_dir / "libfmha.so").exists()


def test_a_damaged_record_makes_every_file_foreign(compiler, bin_dir):
    logged_build(bin_dir)
    (bin_dir / ".built.json").write_text("[1")
    assert logged_build(bin_dir).count("Kept") == 3


def test_builds_at_once_do_the_work_once(compiler, bin_dir):
    with ThreadPoolExecutor(3) as pool:
        logs = list(pool.map(logged_build, [bin_dir] * 3))
    assert sorted(log[:8] for log in logs) == ["", "", "Building"]


def test_a_failed_build_names_the_error_and_keeps_the_old_files(compiler, bin_dir, monkeypatch):
    logged_build(bin_dir)
    before = contents(bin_dir)
    monkeypatch.setenv("CXXFLAGS", "-DBROKEN")
    with pytest.raises(SetupError, match=r"failed: a\.h:1: error: it is broken\nAll of it is in .*\.log"):
        logged_build(bin_dir)
    assert contents(bin_dir) == before


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "", "PATH": ""}, "No C\\+\\+17 compiler was found. Install"),
        ({"CXX": "no-such-compiler"}, "Can't run no-such-compiler"),
        ({"CXX": "true"}, "not a C\\+\\+17 compiler"),
        ({"CXXFLAGS": "'"}, "CXXFLAGS can't be split"),
        ({"NVCC": "no-such-nvcc", "FMHA_CUDA": ""}, "Can't run .*no-such-nvcc.*FMHA_CUDA=0"),
    ],
)
def test_a_missing_tool_is_named_with_the_fix(compiler, bin_dir, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=message):
        logged_build(bin_dir)


def test_asking_for_cuda_without_nvcc_is_an_error(compiler, bin_dir, monkeypatch):
    for name, value in {"NVCC": "", "PATH": "", "CUDA_HOME": str(bin_dir)}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match="needs nvcc"):
        logged_build(bin_dir, cuda=True)


def test_a_folder_that_cannot_be_made_is_an_error(compiler, tmp_path):
    with pytest.raises(SetupError, match="Can't build in"):
        logged_build(tmp_path / "compiler" / "bin")
