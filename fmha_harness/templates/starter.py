"""The few files with which a Python kernel's project starts. They fit into a test suite that exists."""

import json
import os
from pathlib import Path

from fmha_harness.errors import HarnessError
from fmha_harness.kernels.names import absolute, is_library
from fmha_harness.kernels.resolve import is_for_oracle
from fmha_harness.project import GUARDS, carried_project

TEST_FILE = "tests/test_attention_kernel.py"
_TEST = """from pathlib import Path

from fmha_harness import check_kernel

ROOT = Path(__file__).resolve().parents[1]


def test_attention_kernel(monkeypatch):
    monkeypatch.chdir(ROOT)
    # The options of `fmha-harness check` are keywords here: tier="standard", backward=True, jobs=4.
    result = check_kernel({kernel!a}, tier="smoke", root=ROOT)
    assert result.ok, str(result)
"""
_RULE = '''"""What the kernel can't do, or gets wrong for now. Each public function here is a rule."""

from fmha_harness import Skip, rule


@rule(kernels="*")
def bf16_needs_ampere(case, device):
    """An example. For a known bug return XFail("why"), which objects once the bug is mended."""
    if case.precision == "bf16" and 0 < device.compute_cap < 80:
        return Skip("GPUs before sm80 have no bf16")
    return None
'''
_CI = """name: attention kernel
on: [push, pull_request]
jobs:
  check:
    runs-on: ubuntu-latest # a kernel that needs a GPU needs a runner with one
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Set the repository's variable FMHA_HARNESS to where you install from: a wheel, or git+URL.
      - run: pip install "fmha-harness[torch] @ $SOURCE" # and what the kernel imports
        env:
          SOURCE: ${{{{ vars.FMHA_HARNESS }}}}
      # It starts with the failures saved in .fmha/, if that folder is committed.
      - run: fmha-harness check "$KERNEL" --max-time 1200 --junit findings.xml --report run.jsonl
        env:
          KERNEL: {kernel}
      - run: fmha-harness report run.jsonl -o report.html
        if: ${{{{ !cancelled() && hashFiles('run.jsonl') != '' }}}}
      - uses: actions/upload-artifact@v4
        if: ${{{{ !cancelled() }}}}
        with:
          name: attention-kernel
          path: |
            findings.xml
            report.html
"""


def starter_files(kernel: str, folder: Path) -> dict[Path, bytes]:
    """`kernel` is named from the current folder, and the files name it from `folder`."""
    kernel = _from_folder(kernel, folder)
    if "${{" in kernel:
        raise HarnessError(f"a CI job would evaluate the ${{{{ in {kernel}; rename the file")
    texts = {
        TEST_FILE: _TEST.format(kernel=kernel),
        "rules/limits.py": _RULE,
        ".github/workflows/attention-kernel.yml": _CI.format(kernel=json.dumps(kernel, ensure_ascii=False)),
    }
    guards = {Path(guard): (carried_project() / guard).read_bytes() for guard in GUARDS}
    return {Path(name): os.fsencode(text) for name, text in texts.items()} | guards


def _from_folder(kernel: str, folder: Path) -> str:
    here = Path.cwd()
    if not is_for_oracle(kernel, here):
        raise HarnessError(
            f"{kernel} is no Python kernel; name one, as in my.py:attention, or for a binary drop --kernel"
        )
    file, colon, function = (kernel, "", "") if is_library(kernel) else kernel.rpartition(":")
    if not (file.endswith(".py") or is_library(kernel)):
        return kernel
    if not absolute(file, here).is_file():
        raise HarnessError(f"{file} does not exist; name the kernel's file from the current folder")
    return os.path.relpath(absolute(file, here).resolve(), folder.resolve()) + colon + function
