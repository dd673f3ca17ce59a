"""The manual's tables and links agree with the product."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *(ROOT / page for page in sorted(set(re.findall(r"docs/[\w-]+\.md", README.read_text()))))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], file


def test_the_tables_are_those_of_the_code():
    refreshed = runpy.run_path(str(ROOT / "docs/tables.py"))["refreshed"]
    manual = "".join(page.read_text() for page in PAGES)
    assert manual == refreshed(manual), "run `make docs`"
    assert manual != refreshed(manual.replace("<!-- table: options -->", "<!-- table: outcomes -->"))


def test_each_example_file_has_a_link():
    manual = "".join(page.read_text() for page in PAGES)
    files = [file.relative_to(ROOT / "docs") for file in ROOT.glob("docs/examples/**/*.*")]
    assert [file for file in files if f"({file})" not in manual and file.suffix != ".pyc"] == []


@pytest.mark.toolchain
@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint, which .ci/run installs")
def test_the_workflow_passes_actionlint():
    def lint(workflow):
        return subprocess.run(["actionlint", "-"], input=workflow, capture_output=True, text=True)

    workflow = (ROOT / "docs/examples/coverage.yml").read_text()
    assert (lint(workflow).returncode, lint(workflow).stdout) == (0, "")
    assert lint(workflow.replace("runs-on", "run-on")).returncode == 1
