"""The manual's tables and examples agree with the product."""

import re
from pathlib import Path

import pytest

from fmha_harness import FmhaArgs

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_every_field_is_documented_with_its_default_and_flags():
    page = (ROOT / "docs/cases.md").read_text()
    for name, spelling in FmhaArgs.table.spellings.items():
        flags = ", ".join(f"`{flag}`" for flag in (*spelling.valued_flags(), *spelling.bare_flags()))
        assert f"| `{name}` | `{FmhaArgs.table.defaults[name]!r}` | {flags}" in page


def test_the_examples_of_cases_rules_and_sweeps_run(project):
    project.use_bundled_kernel()
    for number, source in enumerate(examples("rules.md")):
        project.write(f"rules/example_{number}.py", source)
    for page in ("cases", "running", "from-nvidia"):
        project.write(f"examples/test_{page.replace('-', '_')}.py", "\n".join(examples(f"{page}.md")))
    project.pytest("examples").assert_outcomes(passed=12 + 16)
    assert "no_fp8_before_ada" in project.cli("rules").stdout


@pytest.mark.slow
def test_the_examples_of_a_python_kernel_and_a_bench_sweep_run_together(project):
    project.write("my.py", "\n".join(examples("kernels.md")))
    project.write("test_speed.py", examples("speed.md")[0])
    project.pytest("test_speed.py", "--fmha-kernel=my.py:attention").assert_outcomes(passed=2)
    assert all(case["metrics"]["tflops"] > 0 for case in project.cases())
    assert project.cli("run", "my.py:declared", "-x-fp32", "-b", 1, "-s", 9).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], file
