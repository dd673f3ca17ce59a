"""The executor and Triton's interpreter agree on each operation, wherever the interpreter is right."""

import os
import subprocess
import sys

import operations
import torch


def test_each_operation(simulated, tmp_path):
    command = [sys.executable, operations.__file__, tmp_path]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    interpreted, kernels = torch.load(tmp_path / "interpreted.pt"), operations.kernels(tmp_path)
    differing = []
    for expression, dtype in operations.CASES:
        floats, integers = operations.result_of(kernels[expression], dtype)
        their_floats, their_integers = interpreted[expression, dtype]
        assert their_floats.any() or their_integers.any(), expression
        tolerance = 1e-5 if expression in operations.CLOSE else 0
        if not (
            torch.equal(integers, their_integers)
            and floats.allclose(their_floats, tolerance, tolerance, True)
        ):
            differing.append((expression, dtype))
    assert differing == []
