"""Follows each page of the manual as a reader would: saves its files, and runs its examples.

A block that starts with `# NAME` is that file. Other Python and shell blocks are run. In a console block,
each command must print what is shown, with anything in place of `...`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from test_docs import PAGES, README, ROOT

FAILING = {
    "README.md": ("fmha-harness check my.py",),
    "failures.md": ("fmha-harness check", "fmha-harness run", "fmha-harness shrink"),
}
"""These show a faulty kernel, and must exit with 1."""
SLOW = {"kernels.md", "tensors.md", "sweeps.md", "failures.md"}
SMALL_SWEEP = """
    from fmha_harness import Sweep, grid

    test_few = Sweep(grid(seq_len=[32, 64]), marks="fmha")
"""
ONE_SHARD = {
    "--tier standard": "--tier smoke",
    "fmha-harness check": "fmha-harness check --shard 1/20",
    'tier="smoke"': 'tier="smoke", shard="1/20"',
}
"""The page on kernels has six whole searches, which would take many minutes."""
_NOTE_FAILURES = """trap 'echo "$? $BASH_COMMAND" >&3' ERR; exec 3>&2 2>&1\n"""


class Reader:
    def __init__(self, page, folder, scripts, stand_ins):
        text = page.read_text()
        for written, used in stand_ins.items():
            text = text.replace(written, used)
        self.blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M)
        self.failing = FAILING.get(page.name, ())
        self.folder = folder
        self.env = {**os.environ, "PATH": f"{scripts}:{os.environ['PATH']}", "FMHA_CUDA": "0"}

    def follow(self):
        examples = []
        for language, text in self.blocks:
            if name := re.match(r"# (\S+\.\w+)\n", text):
                (self.folder / name[1]).write_text(text)
            # .ci/run, the test of installing and the field trial run those.
            elif not re.search(r"^(\$ )?(make|pip) ", text, re.M):
                examples.append((getattr(self, language), text))
        for run, text in examples:
            run(text)

    def python(self, source):
        self.sh(f"python -c {shlex.quote(source)}")

    def console(self, session):
        for command, shown in re.findall(r"^\$ (.*?)\n(.*?)(?=^\$ |\Z)", session, re.S | re.M):
            printed = rest = " ".join(self.sh(command).split())
            for part in filter(None, (" ".join(part.split()) for part in shown.split("..."))):
                _, found, rest = rest.partition(part)
                assert found, f"{command} did not print {part!r}, but {printed}"

    def sh(self, script):
        command = ["bash", "-c", _NOTE_FAILURES + script]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True)
        # On a busy machine, one run may truly be slower than another.
        failed = [line for line in done.stderr.splitlines() if not line.startswith("1 fmha-harness compare")]
        commands = [line.partition("#")[0].strip() for line in script.splitlines()]
        assert failed == [f"1 {line}" for line in commands if line.startswith(self.failing)], done.stdout
        assert done.returncode == 0 or done.stderr, done.stdout
        return done.stdout


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW))
        for page in PAGES
        if "```" in page.read_text() and page != README  # which is followed on an installed package
    ],
)
def test_a_pages_examples_run(project, page):
    project.use_bundled_kernel()
    shutil.copy(ROOT / "docs/examples/my_kernel.cpp", project.path)
    if page.name == "sweeps.md":
        project.write("tests/sweeps/test_fmha.py", SMALL_SWEEP)
        project.time_briefly()
    stand_ins = ONE_SHARD if page.name == "kernels.md" else {"/path/to/fmha.exe": str(ROOT / "bin/fmha.exe")}
    Reader(page, project.path, sysconfig.get_path("scripts"), stand_ins).follow()


@pytest.mark.parametrize(
    "block", ["```sh\nfalse\ntrue\n```", "```console\n$ echo a b\nb ... a\n```", "```python\n1 / 0\n```"]
)
def test_a_wrong_example_is_noticed(tmp_path, block):
    (tmp_path / "page.md").write_text(block)
    with pytest.raises(AssertionError):
        Reader(tmp_path / "page.md", tmp_path, sysconfig.get_path("scripts"), {}).follow()


@pytest.mark.toolchain
def test_the_readme_works_on_an_installed_package(tmp_path, monkeypatch):
    """It is followed on the wheel. A git URL must then install the very same files."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    reader, copy = Reader(README, tmp_path, tmp_path / "env/bin", {}), tmp_path / "copy"
    left_out = shutil.ignore_patterns(".venv*", ".git", "bin", "build", ".*_cache")
    shutil.copytree(ROOT, copy, ignore=left_out)
    commit = "git -c user.name=test -c user.email=test@example.com commit -qm all"
    reader.sh(f"cd copy; git init -q; git add .; {commit}")
    reader.sh(f"{sys.executable} -m venv env; {sys.executable} -m build --outdir dist copy")
    [wheel] = tmp_path.glob("dist/*-py3-none-any.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert tops == {"fmha_harness"}
    reader.sh(f"pip install -q {wheel}")
    assert "bin/fmha.exe" in reader.sh("fmha-harness init bare; cd bare; pytest -m debug --dry-run")

    # That needed no torch. It takes gigabytes, so ours is lent, behind all that was just installed.
    [site] = tmp_path.glob("env/lib/*/site-packages")
    (site / "lent.pth").write_text(f"{Path(find_spec('torch').origin).parents[1]}\n")
    [install] = [text for _, text in reader.blocks if text.startswith("pip install")]
    reader.sh(install.replace("/path/to/clone[torch]", f"{wheel}[torch]"))
    away = copy.rename(tmp_path / "away")
    assert str(site) in reader.sh("python -c 'import fmha_harness; print(fmha_harness.__file__)'")
    reader.folder /= "my-tests"
    reader.follow()
    for name in ("fmha.exe", "fmhca.exe", "libfmha.so"):
        assert b"fmha-harness bundled kernel: cuda=0" in (reader.folder / "bin" / name).read_bytes()

    # Beside an extra, older pip insists on a host.
    reader.sh("pip uninstall -qy fmha-harness")
    reader.sh(f"pip install -q 'fmha-harness[torch] @ git+file://localhost{away}'")
    [record] = site.glob("fmha_harness-*.dist-info/RECORD")
    assert "vcs_info" in record.with_name("direct_url.json").read_text()
    assert hashed_files(record.read_text()) == hashed_files(
        zipfile.Path(wheel, str(record.relative_to(site))).read_text()
    )


def hashed_files(record):
    ours = re.findall(r"^(?:fmha_harness/.*|.*/METADATA|.*/entry_points.txt),sha256=.*", record, re.M)
    assert ours
    return sorted(ours)
