"""torch with a simulated GPU. None of this needs Triton."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fmha_harness import assert_attention, shadow
from fmha_harness.adapters import emulated, torch_sdpa
from fmha_harness.attention.features.run import FAR_PROBES
from fmha_harness.devices.catalogue import find_device
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.oracle.subject import Subject
from fmha_harness.search.build import build_tier
from fmha_harness.simulator.gpu import SimulatedGpu

sys.path.insert(0, str(Path(__file__).parents[1] / "oracle"))

import zoo
import zoo_caches
import zoo_partials
import zoo_serving
from test_caches import cases as cases_of
from test_caches import declared
from test_partial_results import TRAINING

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


def test_nvidia_smi_names_the_simulated_gpu(strict_gpu):
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    assert "L4" in subprocess.run(query, capture_output=True, text=True, check=True).stdout


def test_the_default_generator_has_cudas_seed_and_offset(strict_gpu):
    torch.manual_seed(7)
    generator = torch.cuda.default_generators[0]
    state = generator.get_state()
    seed, offset = state.view(torch.int64).tolist()
    assert (seed, offset % 4) == (7, 0)
    first = torch.rand(3, device="cuda")
    assert generator.get_offset() != offset
    generator.set_state(state)
    assert torch.equal(torch.rand(3, device="cuda"), first)


def test_torchs_other_tools_work_beside_it(strict_gpu):
    x = torch.ones(2, 2, device="cuda", requires_grad=True)
    with torch.autocast("cuda"), torch.cuda.nvtx.range("name"):
        assert (x @ x).dtype == torch.float16
    checkpoint(torch.compile(torch.sin), x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, x.cos())
    assert (torch.accelerator.current_accelerator().type, torch.get_device_module()) == ("cuda", torch.cuda)
    assert isinstance(torch.default_generator, torch.Generator)
    assert not torch.from_numpy(x.detach().cpu().numpy()).is_cuda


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["emulated", "gradients", "all_dense", *zoo_serving.CORRECT])
def test_the_oracle_mixes_no_devices(name, monkeypatch):
    """The harness itself takes the simulated GPU for a real one here, and so runs its own CUDA branches."""
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # so that a replay needs no CUDA graph
    monkeypatch.setattr(
        torch._C, "_dispatch_key_for_device", lambda device: "CPU"
    )  # where memory is poisoned
    for probe in FAR_PROBES:  # the stand-in fills all fresh memory, and so would touch gigabytes
        monkeypatch.setitem(FAR_PROBES, probe, 1 << 20)
    others = {
        "emulated": lambda: emulated.attention,
        "gradients": lambda: torch_sdpa.math,
        "all_dense": zoo.dense,
    }
    subject = Subject(function := (zoo_serving.CORRECT | others)[name]())
    subject.claims = replace(subject.claims, devices=())
    fixed = {"torch_device": "cuda", "backward": name == "gradients"}
    cases = build_tier("smoke", subject.claims, lambda case: not subject.refusal(case), fixed=fixed)
    cases = [
        case
        for case in cases
        if not subject.refusal(case) and case.batch * case.num_head * case.seq_len < 2000
    ]
    cases = [
        case for case in cases if name != "gradients" or all(case.kv_lens or [case.seq_len])
    ]  # torch gives NaN
    cases = [cases[0]._replace(runs=2), *cases[:: 5 if name in others else 20]]

    def on_the_gpu(*args, **keywords):
        with torch.device("cuda"):  # the zoo's kernels name no device
            return function(*args, **keywords)

    subject.function = on_the_gpu
    with SimulatedGpu(find_device("L4"), refuses_mixing=True).running({}):
        answers = {case.id: execute(subject, case.to_flags()) for case in cases}
    failures = {
        answer.reading.output[-900:]: id for id, answer in answers.items() if answer.reading.outcome.fails
    }
    assert not failures, "\n".join(f"{id}: {text}" for text, id in failures.items())
    assert {answer.reading.device for answer in answers.values()} == {"NVIDIA L4"}


@pytest.mark.parametrize(
    "name", ["token_scales", "sequence_scales", "nvfp4", "swizzled", "mxfp4", "ds_mla", "ring"]
)
def test_caches_and_partial_results_mix_no_devices(name, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    monkeypatch.setattr(torch._C, "_dispatch_key_for_device", lambda device: "CPU")
    function = zoo_partials.ring if name == "ring" else zoo_caches.CORRECT[name]()
    subject = Subject(function)
    subject.claims = replace(subject.claims, devices=())
    case = TRAINING if name == "ring" else next(cases_of(function))

    def on_the_gpu(q, k, v, **given):
        with torch.device("cuda"):
            result = function(q, k, v, **given)
        if name != "ring":
            assert_attention(result, q, k, v, **given, **declared(function))
        return result

    subject.function = on_the_gpu
    with SimulatedGpu(find_device("L4"), refuses_mixing=True).running({}):
        answer = execute(subject, case._replace(torch_device="cuda").to_flags(), hint=False)
    assert (answer.reading.outcome, answer.reading.device) == ("passed", "NVIDIA L4"), answer.reading.output


def test_the_checks_of_a_users_tensors_mix_no_devices(strict_gpu):
    q, k, v = torch.randn(3, 1, 2, 40, 16, device="cuda")
    with shadow():
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert assert_attention(out, q, k, v, causal=True) < 1
    with pytest.raises(AssertionError, match="cause: "):
        assert_attention(out, q, k, v, causal=True, scale=0.1)
