"""Runs an fmha.exe and reads its report; and the cases that every build of one must pass."""

import os
import re
import subprocess
from pathlib import Path

BIN = Path(__file__).resolve().parents[2] / "bin"

SHAPE = "-b 3 -h 4 -s 150 -min-s 1 -d 40"
PRECISIONS = ("-fp16", "-fp16-fp32", "-bf16", "-int8", "-e4m3", "-x-fp32")
GPU_PRECISIONS = PRECISIONS[:3]
FEATURES = (
    "",
    "-causal-mask -mqa -pad-s",
    "-v1 -gqa 2 -d 72",
    "-il -d 64 -s 128",
    "-alibi -h 6 -gqa 3",
    "-custom-mask -contiguous-q-kv -s-q 63",
    "-paged-kv -tokens-per-block 7 -s-q 33 -d 33 -dv 1",
    "-paged-kv -pad-s -causal-mask -d 1 -dv 19",
    "-separate-q-k-v -d 192 -dv 128 -save-softmax -h 1",
    "-d 256 -h 1 -causal-mask",
    "-sliding-window-size 54 -s 300 -h 2",
    "-sliding-window-size 55 -bidirectional-sliding-window-mask",
    "-chunked-attention-size 32",
    "-softcapping-scale-bmm1 1.5 -causal-mask",
    "-use-attention-sinks -save-softmax -contiguous-q-kv",
    "-bf16-output -epsilon 0.025 -scale-bmm2 0.3 -scale-softmax 600",
    "-scale-bmm1 0 -causal-mask",
    "-scale-bmm1 -0.2 -causal-mask -x-seed 7",
    "-x-s-q 200 -causal-mask -save-softmax",
    "-x-s-q 200 -x-alibi -x-window 5,none -save-softmax -use-attention-sinks",
    "-x-s-q 170 -x-chunk-size 23",
    "-x-q-lens 4,0,70 -x-kv-lens 0,5,129 -x-window none,3 -save-softmax",
    "-s 0 -x-s-q 3 -paged-kv",
    "-fix-s -min-s 17 -runs 2 -warm-up-runs 1",
)


class Run:
    def __init__(self, program, flags, wrapper=(), **variables):
        # Only the stand-in finds a GPU, so the results are the same on a GPU box.
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **variables}
        words = flags.split() if isinstance(flags, str) else flags
        done = subprocess.run(
            [*wrapper, program, *words], env=environment, capture_output=True, text=True, timeout=300
        )
        self.status, self.out, self.err = done.returncode, done.stdout, done.stderr
        plain = re.sub(r"\x1b\[[0-9;]*m", "", self.out)
        self.fields = dict(re.findall(r"^(\S.*?)[ .]*: (.*)$", plain, re.MULTILINE))

    def __repr__(self):
        return f"exit status {self.status}\n{self.out}{self.err}"

    def assert_passed(self):
        assert (self.status, self.fields.get("Checks"), self.err) == (0, "SUCCESS", ""), repr(self)
        assert int(self.fields["Tested"]) > 0, repr(self)

    def assert_failed(self):
        assert (self.status, self.fields.get("Checks")) == (1, "FAILED"), repr(self)


def fmha(flags, **variables):
    return Run(BIN / "fmha.exe", flags, **variables)


def fmhca(flags, **variables):
    return Run(BIN / "fmhca.exe", flags, **variables)
