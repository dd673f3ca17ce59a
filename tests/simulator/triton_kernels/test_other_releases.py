"""Kernels that were written for another release of Triton, or that extend its classes."""

SMALL = "-fp16-fp32 -b 1 -h 1 -s 1 -d 16 -x-probe noise".split()
ONE_KEY = """
import torch, triton, triton.language as tl

{tuner}
@triton.jit
def copy(v, out, D: tl.constexpr, STEP: tl.constexpr):
    tl.store(out + tl.arange(0, D), {value})

def attention(q, k, v, scale):
    out = torch.empty_like(v)
    copy[(1,)](v, out, 16{step})
    return out
"""
OWN_TUNER = """
class Tuner(triton.runtime.Autotuner):
    def run(self, *args, **keywords):
        return super().run(*args, **keywords)

CONFIGS = [triton.Config({"STEP": step}) for step in (0, 1)]
@lambda function: Tuner(function, function.arg_names, CONFIGS, [], None, None)"""


def test_a_removed_api_names_the_last_release_that_has_it(project):
    project.write("old.py", ONE_KEY.format(tuner="", value="tl.libdevice.abs(tl.load(v))", step=", 0"))
    result = project.cli("run", "old.py:attention", *SMALL)
    assert "uses tl.libdevice" in result.stdout + result.stderr
    assert "Triton 2.0.0 is the last release that has it" in result.stdout + result.stderr


def test_each_configuration_of_a_subclassed_autotuner_can_be_chosen(project):
    value = "tl.load(v + tl.arange(0, D)) + STEP"
    project.write("mine.py", ONE_KEY.format(tuner=OWN_TUNER, value=value, step=""))
    choices = (["-x-autotune", f"copy:STEP={step},num_warps=4,num_stages=3"] for step in (0, 1))
    assert [project.cli("run", "mine.py:attention", *SMALL, *choice).returncode for choice in choices] == [
        0,
        1,
    ]
