"""`fmha-harness adapt`, as a user runs it."""

import ast
import subprocess
import sys

import pytest

from fmha_harness.cli import main

pytest.importorskip("torch")

KERNEL = """
import os, time, torch

def odd(query, key, value):
    print("chatter")
    if query.dtype == torch.bfloat16:
        os.abort()
    if query.dtype != torch.float32:
        raise TypeError("fp32\\nraise SystemExit(7)\\r\\x1b[31m\\u2028raise SystemExit(7)")
    if query.shape[1] != key.shape[1]:
        raise ValueError('"\\nraise SystemExit(7)')
    return (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value

def crashes(q, k, v):
    print("last words", flush=True)
    os.abort()

def hangs(q, k, v):
    time.sleep(600)

def wrong(q, k, v, causal=False):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(3)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)

def other(q, k, v, secret):
    return secret.open()
"""


@pytest.fixture
def adapt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "it's mine").mkdir()
    (tmp_path / "it's mine/mine.py").write_text(KERNEL)

    def run(function, *options):
        code = main(["adapt", f"it's mine/mine.py:{function}", "--device", "cpu", *options])
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.slow
def test_the_wrapper_works_from_any_folder_and_quotes_the_kernel_only_in_comments(adapt, tmp_path):
    code, said = adapt("odd", "-o", "out/wrapper.py")
    assert code == 1, said
    assert "crashes its process" in said
    assert "chatter" not in said
    assert "\x1b" not in said
    source = (tmp_path / "out/wrapper.py").read_text()
    assert "SystemExit" in source
    assert "SystemExit" not in ast.unparse(ast.parse(source))
    flags = ["-x-fp32", "-s", "40", "-d", "16", "-b", "1", "-h", "2"]
    command = [sys.executable, "-m", "fmha_harness", "run", f"{tmp_path}/out/wrapper.py:attention", *flags]
    done = subprocess.run(command, cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("function", "options", "code", "words"),
    [
        ("crashes", [], 1, ["crashes its process", "last words"]),
        ("hangs", ["--timeout", "1"], 1, ["hangs for over 1 s", "--timeout"]),
        ("missing", [], 2, ["has no 'missing'"]),
        pytest.param("other", [], 2, ["no call of the kernel", "secret="], marks=pytest.mark.slow),
    ],
)
def test_no_wrapper_is_written_for_a_kernel_that_gives_no_answer(
    adapt, tmp_path, function, options, code, words
):
    ended, said = adapt(function, "-o", "wrapper.py", *options)
    assert ended == code, said
    assert all(word in said for word in words), said
    assert not (tmp_path / "wrapper.py").exists()


@pytest.mark.slow
def test_a_wrong_answer_is_exit_1_though_the_wrapper_is_written(adapt, tmp_path):
    code, said = adapt("wrong", "-o", "wrapper.py")
    assert (code, "- WRONG: " in said, (tmp_path / "wrapper.py").exists()) == (1, True, True), said


def test_the_timeout_covers_the_import(adapt, tmp_path):
    (tmp_path / "it's mine/mine.py").write_text("import time\ntime.sleep(600)")
    code, said = adapt("any", "-o", "wrapper.py", "--timeout", "1")
    assert (code, "hangs for over 1 s while it is loaded" in said) == (1, True), said


def test_no_file_is_lost(adapt, tmp_path):
    (tmp_path / "wrapper.py").write_text("reviewed")
    assert "--force" in adapt("odd", "-o", "wrapper.py")[1]
    assert "own file" in adapt("odd", "-o", "it's mine/mine.py", "--force")[1]
    assert adapt("missing", "-o", "wrapper.py", "--force")[0] == 2
    assert (tmp_path / "wrapper.py").read_text() == "reviewed"
    assert (tmp_path / "it's mine/mine.py").read_text() == KERNEL
