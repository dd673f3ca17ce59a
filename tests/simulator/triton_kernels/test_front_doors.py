"""Triton kernels as their authors wrote them, through each command."""

import re
from pathlib import Path

import pytest

import fmha_harness

EXAMPLE = (Path(fmha_harness.__file__).parent / "adapters/triton_flash.py").read_text()
SMALL = "-fp16-fp32 -b 1 -h 2 -s 70 -d 32 -x-probe noise".split()
READS_PAST_K = EXAMPLE.replace("k_strides[2], live & (d < D)", "k_strides[2], d < D")
LARGE_TILES = """
import torch, triton, triton.language as tl
from fmha_harness import kernel

@triton.jit
def forward(q, k, v, out, n, scale, D: tl.constexpr, TILE: tl.constexpr):
    rows, d = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.program_id(0) * n * D + tl.arange(0, D)[None, :]
    tile = tl.load(q + rows * D + d, rows < n, 0.0)
    peak, total = tl.full((TILE, 1), float("-inf"), tl.float32), tl.zeros((TILE, 1), tl.float32)
    result = tl.zeros((TILE, D), tl.float32)
    for start in range(0, n, TILE):
        j = start + tl.arange(0, TILE)
        scores = tl.dot(tile, tl.trans(tl.load(k + j[:, None] * D + d, j[:, None] < n, 0.0))) * scale
        scores = tl.where(j[None, :] < n, scores, float("-inf"))
        new = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay, peak = tl.exp(scores - new), tl.exp(peak - new), new
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        result = tl.dot(weights.to(tl.float16), tl.load(v + j[:, None] * D + d, j[:, None] < n, 0.0), result * decay)
    tl.store(out + rows * D + d, result / total, rows < n)

def refuses(case):
    is_plain = not (case.seq_len_q or case.num_kv_heads or case.head_dim_v or case.kv_lens) and case.seq_len
    return None if is_plain else "it is for plain self-attention"

@kernel(precisions="fp16_fp32", head_dims=[32, 128], contiguous=True, differentiable=False, refuses=refuses)
def attention(q, k, v, scale):
    assert q.is_cuda
    (batch, heads, n, d), out = q.shape, torch.empty_like(q)
    forward[(batch * heads, triton.cdiv(n, 128))](q, k, v, out, n, scale, d, 128, num_warps=8, num_stages=3)
    return out
"""


def line_of(source, words):
    return 1 + next(at for at, line in enumerate(source.splitlines()) if words in line)


def said(result):
    return result.stdout + result.stderr


def test_the_example_passes_and_everything_says_that_the_gpu_was_simulated(project):
    result = project.cli("check", "-v", "triton-flash", "--report", "report.jsonl")
    assert result.returncode == 0, said(result)
    assert "device:     simulated H100 (sm90); the hardware is cpu" in result.stdout
    assert re.search(r"^OK: \d+ passed.* on a simulated H100 \(sm90\)", result.stdout, re.MULTILINE)
    assert "every line of its Triton kernels ran" in result.stdout
    assert "paths found" not in result.stdout
    passed = [case for case in project.cases() if case["outcome"] == "passed"]
    assert {case["id"].partition("-")[0] for case in passed} == {"fp16_fp32", "bf16", "fp32"}
    assert {line["device"] for line in (project.lines("report.jsonl")[0], *passed)} == {
        "simulated H100 (sm90)"
    }


@pytest.mark.parametrize("options", [[], ["--isolate"]])
def test_run_names_the_line_the_tensor_and_the_program(project, options):
    project.write("mine.py", READS_PAST_K)
    line = line_of((project.path / "mine.py").read_text(), "k_tile = ")
    result = project.cli("run", *options, "mine.py:attention", *SMALL)
    assert result.returncode == 1
    assert f"mine.py:{line}: program (3) reads past the end of `k` (shape [1, 2, 70, 32])" in result.stdout
    assert "nanobind" not in result.stderr


def test_pytest_and_shrink(project):
    project.write("mine.py", READS_PAST_K)
    project.write(
        "test_it.py",
        "from fmha_harness import FmhaArgs, Sweep\n"
        "test_it = Sweep([FmhaArgs(s, s, 32, 2, 2, 'fp16_fp32', probe='noise') for s in (64, 70)])",
    )
    ran = project.pytest("test_it.py", "--fmha-kernel=mine.py:attention", "--mock-gpu=A100")
    assert [(case["outcome"], case["device"]) for case in project.cases()] == [
        (outcome, "simulated A100 (sm80)") for outcome in ("passed", "sanitizer")
    ]
    ran.stdout.fnmatch_lines(["executed 2 on simulated A100*"])
    shrunk = project.cli("shrink", "report.jsonl", "--budget", "12", "--export", "bug")
    assert re.search(r"run --device sim --mock-gpu A100 \S*mine.py:attention .*-b 1 -h 1", shrunk.stdout), (
        said(shrunk)
    )
    assert "needs a real GPU" in shrunk.stdout


@pytest.mark.parametrize("setter", ["the user", "the kernel"])
def test_the_simulator_takes_the_interpreters_place(project, monkeypatch, setter):
    """As a kernel was written for the interpreter: on the CPU, and with tiles that no GPU has room for."""
    source = EXAMPLE.replace('devices="cuda"', 'devices="cpu"').replace("= 32, 64", "= 512, 2048")
    if setter == "the user":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    else:
        source = source.replace(
            "import torch\n", "import os\nos.environ['TRITON_INTERPRET'] = '1'\nimport torch\n"
        )
    project.write("inner.py", source)
    project.write("mine.py", "from inner import attention")
    result = project.cli("run", "mine.py:attention", "-bf16", *SMALL[1:])
    assert (result.returncode, "simulated H100" in result.stdout) == (0, True), said(result)


def test_triton_may_be_imported_only_in_a_call(project):
    project.write(
        "inner.py", EXAMPLE.replace("    (batch, heads, q", "    assert q.is_cuda\n    (batch, heads, q")
    )
    project.write(
        "mine.py", "def f(q, k, v, scale):\n    import inner\n    return inner.attention(q, k, v, scale)"
    )
    result = project.cli("run", "mine.py:f", *SMALL)
    assert (result.returncode, "simulated H100" in result.stdout) == (0, True), said(result)


def test_what_is_not_simulated_is_no_fault_and_no_pass(project):
    assembly = 'tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=r,r", [total], tl.float32, True, 1)'
    project.write(
        "mine.py",
        EXAMPLE.replace("tl.log(total)", assembly).replace('"bf16", "fp32"),', "), head_dims=[16],"),
    )
    result = project.cli(
        "check", "mine.py:attention", "--shard", "1/20", "--min-passed", "1", "--report", "report.jsonl"
    )
    assert result.returncode == 1
    assert re.search(r"unverified: mine.py:\d+: the simulator lacks inline assembly", result.stdout), said(
        result
    )
    assert {case["outcome"] for case in project.cases()} <= {"unverified", "skipped"}


def test_the_summary_lists_lines_that_never_ran_and_masks_that_were_never_false(project):
    source = LARGE_TILES.replace(
        "    peak, total =", "    if scale > 99:\n        tile += tl.load(q)\n    peak, total ="
    )
    project.write(
        "mine.py",
        source.replace("head_dims=[32, 128]", "head_dims=[32], key_lens=[128], heads=[1, 2], batches=[1]"),
    )
    written = (project.path / "mine.py").read_text()
    result = project.cli("check", "-v", "mine.py:attention")
    assert f"lines that no case ran: mine.py:{line_of(written, 'tile += ')}\n" in result.stdout, said(result)
    masked = (
        line_of(written, words) for words in ("tile = ", "scores = tl.dot", "result = tl.dot", "tl.store")
    )
    assert f"masks that were never false: mine.py:{', '.join(map(str, masked))}\n" in result.stdout


@pytest.mark.parametrize(("model", "limit"), [("H100", None), ("L4", 101376), ("MI300X", 65536)])
def test_tiles_must_fit_the_models_shared_memory(project, model, limit):
    project.write("mine.py", LARGE_TILES)
    flags = "-fp16-fp32 -b 1 -h 1 -s 300 -d 128 -x-probe noise".split()
    result = project.cli("run", "mine.py:attention", *flags, "--mock-gpu", model)
    assert result.returncode == int(bool(limit)), said(result)
    assert not limit or re.search(rf"shared memory, Required: \d+, Hardware limit: {limit}", said(result))


def test_a_rule_is_suggested_for_the_gpu_that_is_too_small(project):
    project.write("mine.py", LARGE_TILES)
    check = [
        "check",
        "mine.py:attention",
        "--shard",
        "1/6",
        "--no-shrink",
        "--report",
        "report.jsonl",
        "--mock-gpu",
    ]
    assert project.cli(*check, "L4").returncode == 1
    suggested = project.cli("rules", "suggest", "report.jsonl", "--budget", "10")
    assert "hardware.compute_cap not in (89,)" in suggested.stdout, said(suggested)
    project.write("rules/suggested.py", suggested.stdout)
    for model, outcomes in (("L4", {"passed", "xfailed"}), ("H100", {"passed"})):
        assert project.cli(*check, model).returncode == 0
        assert {case["outcome"] for case in project.cases()} - {"skipped"} == outcomes


def test_a_compile_error_fails_the_case(project):
    project.write(
        "mine.py", LARGE_TILES.replace("weights.to(tl.float16)", "weights.to(tl.float8e4nv).to(tl.float16)")
    )
    result = project.cli("run", "--mock-gpu", "A100", "mine.py:attention", *SMALL)
    assert (result.returncode, "fp8e4nv not supported" in said(result)) == (1, True), said(result)


def test_a_configuration_that_does_not_fit_is_passed_over(project):
    configs = "[triton.Config({'TILE': tile}, num_warps=8, num_stages=3) for tile in (128, 32)]"
    source = LARGE_TILES.replace("@triton.jit", f"@triton.autotune({configs}, ['n'])\n@triton.jit")
    source = source.replace(
        "[(batch * heads, triton.cdiv(n, 128))]", "[lambda m: (batch * heads, triton.cdiv(n, m['TILE']))]"
    )
    source = source.replace(", 128, num_warps=8, num_stages=3)\n", ")\n")
    project.write(
        "mine.py",
        source.replace("head_dims=[32, 128]", "head_dims=[128], key_lens=[256], heads=[1], batches=[1]"),
    )
    result = project.cli("check", "-v", "mine.py:attention", "--mock-gpu", "L4")
    assert result.returncode == 0, said(result)
    assert (
        "too large for this GPU, or refused by the compiler: forward:TILE=128,num_warps=8,num_stages=3"
        in result.stdout
    )


BACKWARD = """
import torch, triton, triton.language as tl

@triton.jit
def copy(source, target, count, EXTRA: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target + at, tl.load(source + at, at < count + EXTRA), at < count)

class Through(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        assert gradient.is_cuda
        result = torch.empty(gradient.shape, dtype=gradient.dtype, device="cuda")
        copy[(triton.cdiv(result.numel(), 1024),)](gradient.contiguous(), result, result.numel(), {extra})
        return result

def attention(q, k, v, scale):
    return Through.apply(((q.float() @ k.float().mT * scale).softmax(-1) @ v.float()).to(q.dtype))
"""


@pytest.mark.parametrize("extra", [0, 1])
def test_a_backward_pass_is_simulated_and_checked(project, extra):
    project.write("mine.py", BACKWARD.format(extra=extra))
    result = project.cli("run", "mine.py:attention", *SMALL, "-x-backward")
    assert result.returncode == extra, said(result)
    assert ("reads past the end of `source` (from the gradient of the output" in result.stdout) == bool(extra)


def test_adapt_wraps_a_triton_kernel(project):
    theirs = LARGE_TILES.partition("def refuses")[0] + (
        "def flash(query, key, value, sm_scale):\n"
        "    assert query.is_cuda and query.shape == key.shape == value.shape and query.dtype == torch.float16\n"
        "    assert query.shape[-1] == 32\n"
        "    q, k, v = (t.transpose(1, 2).contiguous() for t in (query, key, value))\n"
        "    (batch, heads, n, d), out = q.shape, torch.empty_like(q)\n"
        "    forward[(batch * heads, triton.cdiv(n, 64))](q, k, v, out, n, sm_scale, d, 64)\n"
        "    return out.transpose(1, 2)\n"
    )
    project.write("theirs.py", theirs)
    adapted = project.cli("adapt", "theirs.py:flash", "-o", "wrapper.py")
    assert (adapted.returncode, "simulated GPU" in adapted.stdout) == (0, True), said(adapted)
    result = project.cli("run", "wrapper.py:attention", *SMALL)
    assert (result.returncode, "simulated H100" in result.stdout) == (0, True), said(result)
