"""A check as JUnit XML: one failed test for each finding, or else one test with the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from fmha_harness.errors import SetupError
from fmha_harness.replacing import replace_file
from fmha_harness.results import text
from fmha_harness.results.finding import Finding
from fmha_harness.wording import printable


def require_free(path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if b"<testsuite" not in file.read(4096):
                raise SetupError(f"{path} exists and is not a JUnit file; choose another file name")


def write_junit(
    path: Path, kernel: str, findings: Sequence[Finding], *, ok: bool, verdict: str, seconds: float, cwd: Path
) -> None:
    suite = ElementTree.Element(
        "testsuite", name="fmha-harness", time=f"{seconds:.3f}", errors="0", skipped="0"
    )

    def add(name: str) -> ElementTree.Element:
        return ElementTree.SubElement(suite, "testcase", classname=printable(kernel), name=printable(name))

    titles = [f"{finding.severity}: {finding.title}" for finding in findings]
    for at, (title, finding) in enumerate(zip(titles, findings, strict=True)):
        test = add(title + (f" ({titles[: at + 1].count(title)})" if title in titles[:at] else ""))
        message = printable(finding.cause or finding.case.message)
        failure = ElementTree.SubElement(test, "failure", type=finding.severity.value, message=message)
        failure.text = "\n".join(text.finding(finding, cwd))
    if not findings:
        tag = "system-out" if ok else "failure"
        ElementTree.SubElement(add("check"), tag).text = printable(verdict)
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(findings) or int(not ok)))
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    replace_file(path, [ElementTree.tostring(suites, "utf-8", xml_declaration=True), b"\n"])
