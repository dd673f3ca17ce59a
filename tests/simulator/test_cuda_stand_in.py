"""torch with a simulated GPU. None of this needs Triton."""

import pytest
import torch

from fmha_harness import FmhaArgs, assert_attention, shadow
from fmha_harness.adapters import emulated
from fmha_harness.devices.catalogue import find_device
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.oracle.subject import Subject
from fmha_harness.search.build import build_tier
from fmha_harness.simulator.gpu import SimulatedGpu

SMALL = ["-fp16-fp32", "-b", "1", "-h", "2", "-s", "70", "-d", "32"]
PLAIN = """
import torch
from fmha_harness import kernel

{before}
def attention(q, k, v, scale):
    {first}
    return ((q.float() @ k.float().mT * scale).softmax(-1) @ v.float()).to(q.dtype)
"""


@pytest.fixture
def strict_gpu():
    with SimulatedGpu(find_device("L4"), refuses_mixing=True).running({}):
        yield


def test_tensors_are_where_the_code_put_them(strict_gpu):
    there, here = torch.ones(3, device="cuda"), torch.ones(3)
    for tensor in (
        there,
        there * 2,
        here.cuda(),
        here.to(there),
        here.to("cuda:0", torch.half),
        there.new_ones(1),
    ):
        assert (tensor.is_cuda, tensor.device, tensor.get_device()) == (True, torch.device("cuda:0"), 0)
    for tensor in (here, here[1:] + 1, there.cpu(), there.to("cpu"), torch.zeros_like(there, device="cpu")):
        assert (tensor.is_cuda, tensor.device.type) == (False, "cpu")
    assert (there * torch.tensor(2.0))[torch.tensor([0])].is_cuda
    with pytest.raises(RuntimeError, match="same device"):
        there + here


def test_fresh_memory_holds_nan_and_the_model_answers_queries(strict_gpu):
    assert torch.empty(5, device="cuda").isnan().all()
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    assert (properties.name, properties.multi_processor_count) == ("NVIDIA L4", 58)
    assert torch.cuda.get_device_capability() == (8, 9)
    stream = torch.cuda.Stream()
    with torch.cuda.device(0), torch.cuda.stream(stream), torch.device("cuda"):
        stream.wait_stream(torch.cuda.current_stream())
        assert torch.rand(2, generator=torch.Generator("cuda").manual_seed(1)).is_cuda


@pytest.mark.parametrize(
    ("before", "first", "options"),
    [
        ("", "assert q.is_cuda", []),
        ("@kernel(devices='cuda')", "assert q.device.type != 'cpu'", []),
        ("CAPABILITY = torch.cuda.get_device_capability()", "assert CAPABILITY == (9, 0)", []),
        ("", "assert torch.cuda.is_available()", ["--device", "sim"]),
        (
            "@torch.library.custom_op('mine::same', mutates_args=(), device_types='cuda')\n"
            "def same(x: torch.Tensor) -> torch.Tensor:\n"
            "    assert x.is_cuda\n"
            "    return x.clone()\n",
            "q = same(q)",
            [],
        ),
    ],
)
def test_a_kernel_that_asks_for_cuda_gets_it(project, before, first, options):
    project.write("mine.py", PLAIN.format(before=before, first=first))
    result = project.cli("run", "mine.py:attention", *SMALL, *options)
    assert (result.returncode, "simulated H100" in result.stdout) == (0, True), result.stdout + result.stderr


def test_a_kernel_that_can_do_without_cuda_stays_on_the_cpu(project):
    before = "DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'"
    project.write("mine.py", PLAIN.format(before=before, first="assert q.device.type == DEVICE"))
    result = project.cli("run", "mine.py:attention", *SMALL)
    assert (result.returncode, "simulated" in result.stdout) == (0, False), result.stdout + result.stderr


def test_compiled_cuda_code_is_no_fault_and_no_pass(project):
    before = "torch.library.define('mine::native', '(Tensor x) -> Tensor')\n@kernel(devices='cuda')"
    project.write("mine.py", PLAIN.format(before=before, first="torch.ops.mine.native(q)"))
    result = project.cli("run", "mine.py:attention", *SMALL)
    assert (result.returncode, "can't run compiled CUDA code" in result.stderr) == (2, True), result.stderr


def test_a_binary_is_never_simulated(project):
    result = project.cli("check", "bin/fmha.exe", "--device", "sim")
    assert (result.returncode, "--device sim is for Python kernels" in result.stderr) == (2, True)


def on_cuda(subject, cases):
    """The harness itself takes the simulated GPU for a real one here, and so runs its own CUDA branches."""
    answers = [(case, execute(subject, case._replace(torch_device="cuda").to_flags())) for case in cases]
    assert [(c.id, a.stderr) for c, a in answers if a.reading.outcome.fails] == []
    assert {answer.reading.device for _, answer in answers} == {"NVIDIA L4"}


def small_cases(subject, step, **fixed):
    cases = build_tier("smoke", subject.claims, lambda case: not subject.refusal(case), fixed=fixed)
    return [c for c in cases if not subject.refusal(c) and c.batch * c.num_head * c.seq_len < 2000][::step]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["emulated", "serving", "backward"])
def test_the_oracle_mixes_no_devices(kernel, monkeypatch, request):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # so that a replay needs no CUDA graph
    monkeypatch.syspath_prepend(request.config.rootpath / "tests/oracle")
    from zoo import CORRECT

    from fmha_harness.adapters import torch_sdpa

    functions = {
        "emulated": emulated.attention,
        "serving": CORRECT["paged_cache"](),
        "backward": torch_sdpa.math,
    }
    subject = Subject(functions[kernel])
    cases = small_cases(subject, 3, **{"backward": True} if kernel == "backward" else {})
    assert len(cases) > 20
    request.getfixturevalue("strict_gpu")
    on_cuda(subject, [*cases, FmhaArgs(64, 64, 32, 1, 2, "bf16", runs=2)] if kernel == "emulated" else cases)


def test_the_checks_of_a_users_tensors_mix_no_devices(strict_gpu):
    q, k, v = torch.randn(3, 1, 2, 40, 16, device="cuda")
    with shadow():
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert assert_attention(out, q, k, v, causal=True) < 1
    with pytest.raises(AssertionError, match="cause: "):
        assert_attention(out, q, k, v, causal=True, scale=0.1)
