"""`check` and `run` take a kernel as its author has it: in a package, with its own checks and conventions."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

PLAIN = ("-bf16", "-b", 2, "-h", 2, "-s", 64, "-d", 32)
MATH = """
    import torch

    def attend(q, k, v, scale, hidden=None):
        k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for t in (k, v))
        scores = q.float() @ k.mT * scale
        scores = scores if hidden is None else scores.masked_fill(hidden, -torch.inf)
        return (scores.softmax(-1).nan_to_num() @ v).to(q.dtype)
"""
CHECKED = """
    from shared import attend

    def attention(q, k, v, scale):
        assert q.shape[-1] == v.shape[-1] == 32
        if q.shape[2] != k.shape[2] or q.shape[2] % 64 or not 0 < q.shape[2] <= 192:
            raise ValueError("only short self-attention, in whole tiles")
        return attend(q, k, v, scale)
"""
FORMS = {
    "function": """
        class Kernel(torch.autograd.Function):
            @staticmethod
            def forward(ctx, Q, K, V, sm_scale):
                return attend(*(t.transpose(1, 2) for t in (Q, K, V)), sm_scale).transpose(1, 2)
    """,
    "constructor": """
        class Kernel(torch.nn.Module):
            def __init__(self, head_dim):
                super().__init__()
                self.scale = head_dim**-0.5

            def forward(self, query, key, value):
                return attend(query, key, value, self.scale)
    """,
    "plan": """
        class Kernel:
            def plan(self, sm_scale):
                self.scale = sm_scale

            def run(self, q, kv):
                return attend(q, *kv.chunk(2, -1), self.scale)
    """,
}


@pytest.fixture
def project(project):
    project.write("shared.py", MATH)
    return project


def write_package(project, last_line="return attend(q, k, v, scale)"):
    project.write("src/fast/__init__.py", "import fast_extension_that_is_not_built")
    project.write("src/fast/helpers.py", MATH)
    project.write("src/fast/ops/__init__.py", "")
    project.write(
        "src/fast/ops/fast.py", f"from ..helpers import attend\ndef attention(q, k, v, scale):\n {last_line}"
    )
    return "src/fast/ops/fast.py:attention"


def test_a_file_in_a_package_loads_though_the_package_does_not(project):
    run = project.cli("run", write_package(project), *PLAIN)
    assert (run.returncode, "without the rest of fast/__init__.py" in run.stderr) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_class_is_read_and_called(project, form):
    project.write("my.py", f"        import torch\n        from shared import attend\n{FORMS[form]}")
    assert project.cli("run", "my.py:Kernel", *PLAIN).returncode == 0


@pytest.mark.slow
def test_a_numpy_function_is_called_with_arrays(project):
    project.write(
        "my.py",
        """
        import numpy as np

        def attention(Q, K, V):
            scores = Q.astype(np.float64) @ K.T / np.sqrt(Q.shape[-1])
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            return (weights / weights.sum(-1, keepdims=True) @ V).astype(Q.dtype)
        """,
    )
    assert (
        project.cli("run", "--adapt", "my.py:attention", "-x-fp32", "-b", 1, "-h", 1, "-s", 40).returncode
        == 0
    )


@pytest.mark.slow
def test_its_own_checks_are_limits_with_their_lines(project):
    project.write("my.py", CHECKED)
    run = project.cli("check", "my.py:attention", "--report=report.jsonl")
    assert run.returncode == 0
    assert "my.py:4: assert q.shape[-1] == v.shape[-1] == 32" in run.stdout
    assert "my.py:6: only short self-attention, in whole tiles" in run.stdout
    outcomes = project.lines()[-1]["outcomes"]
    assert outcomes["passed"] > 5 * outcomes.get("skipped", 0)


@pytest.mark.parametrize(
    "statement", ["assert q.float().abs().max() < 1e-3", "[][0]", "assert (q @ k.mT).shape[0] == 99"]
)
def test_any_other_exception_is_a_failure(project, statement):
    project.write("my.py", f"def attention(q, k, v, scale):\n    {statement}")
    run = project.cli("run", "my.py:attention", *PLAIN)
    assert (run.returncode, 'my.py", line 2' in run.stderr) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", ", num_warps"], ids=["like the contract", "foreign"])
def test_a_fault_that_another_layout_would_hide_is_not_read_as_that_layout(project, more):
    project.write(
        "my.py",
        f"""
        def attention(q, k, v{more}):
            out = (q.double() @ k.double().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.double()
            return (out.exp() if k.shape[2] > 40 else out).to(q.dtype)
        """,
    )
    assert (
        project.cli("run", "my.py:attention", "-bf16", "-b", 2, "-h", 2, "-s", 20, "-d", 32).returncode == 0
    )
    assert project.cli("run", "my.py:attention", *PLAIN).returncode == 1


@pytest.mark.slow
def test_a_sliding_window_of_one_key_more_is_a_fault(project):
    project.write(
        "my.py",
        """
        import torch
        from shared import attend

        def attention(Q, K, V, sliding_window=None):
            behind = torch.arange(K.shape[2] - Q.shape[2], K.shape[2])[:, None] - torch.arange(K.shape[2])
            hidden = (behind < 0) | (behind > (sliding_window or 2**30))
            return attend(Q, K, V, Q.shape[-1] ** -0.5, hidden)
        """,
    )
    assert project.cli("shrink", "my.py:attention", *PLAIN, "-causal-mask").returncode == 0
    run = project.cli("run", "my.py:attention", *PLAIN, "-causal-mask", "-x-window", "5,0")
    assert (run.returncode, "one key too wide" in run.stderr) == (1, True)


@pytest.mark.slow
def test_the_debug_tests_run_a_few_cases_that_the_kernel_takes(project):
    project.write("my.py", CHECKED)
    assert project.pytest("-m", "debug", "--fmha-kernel=my.py:attention").ret == 0
    assert [case["outcome"] for case in project.cases()].count("passed") >= 3


@pytest.mark.slow
def test_a_wrapped_kernel_in_a_package_is_exported_with_its_wrapper(project):
    kernel = write_package(project, "return attend(q, k, v, scale, torch.arange(k.shape[2]) == 9)")
    file = project.path / kernel.partition(":")[0]
    file.write_text(
        "import torch\n"
        + file.read_text().replace("(q, k, v, scale):", "(Q, K, V, scale):\n q, k, v = Q, K, V")
    )
    assert project.cli("shrink", kernel, *PLAIN, "--export", "bug").returncode == 1

    def repro(*folder):
        command = [sys.executable, "repro.py", *folder]
        return subprocess.run(command, cwd=project.path / "bug", capture_output=True, text=True)

    assert (repro().returncode, "Traceback" in repro().stderr) == (1, False)
    file.write_text(file.read_text().replace("== 9", "< 0"))
    assert repro(project.path / "src").returncode == 0
