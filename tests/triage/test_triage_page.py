"""The HTML page, in headless Chromium."""

import os

import pytest
from chromium import browser, find_chromium
from made_reports import result, timing, write_report

from fmha_harness import FmhaArgs, grid
from fmha_harness.results.finding import Finding, Severity

pytestmark = pytest.mark.toolchain

DIAGNOSIS = {
    "cause": "mask",
    "lines": ["mask: row 0 also sees key 1"],
    "maps": [{"kind": "mask", "title": "Mask", "rows": ["12", "11"]}],
}


@pytest.fixture(scope="module")
def chromium():
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not on PATH")
    with browser() as running:
        yield running


@pytest.fixture
def show(project, command, chromium):
    """Opens the page of some reports. No error and no request beyond the page itself may follow."""
    context = chromium.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    tab, events, address = context.new_page(), [], (project.path / "report.html").as_uri()
    tab.on("pageerror", events.append)
    tab.on("console", lambda message: message.type != "error" or events.append(message))
    tab.on("request", lambda request: request.url == address or events.append(request))

    def open_page(*runs):
        reports = [write_report(project.path / f"{n}.jsonl", results) for n, results in enumerate(runs)]
        assert command("report", *reports).code == 0
        tab.goto(address)
        return tab

    yield open_page
    context.close()
    assert events == []


def run_on(device):
    for case in grid(seq_len=[12, 128, 512], head_dim=[40, 64, 72, 256], causal=[False, True]):
        if case.head_dim == 256:
            step = {"rule": "narrow_heads", "effect": "skip", "reason": "too wide"}
            yield result(case, "skipped", device=device, rules=[step], message="narrow_heads: too wide")
        elif case.head_dim % 16 and case.causal:
            yield result(case, "mismatch", device=device, diagnosis=DIAGNOSIS)
        else:
            yield result(
                case, device=device, metrics=timing(10, tflops=case.seq_len, margin=case.head_dim / 100)
            )


@pytest.fixture
def tab(show):
    return show(run_on("A100 (sm80)"), run_on("H100 (sm90)"))


def test_a_finding_is_shown_as_text_and_narrows_the_page_to_its_cases(show):
    cases = list(run_on("cpu"))
    first, second, *_ = (case for case in cases if case.outcome == "mismatch")
    finding = Finding(
        severity=Severity.WRONG,
        title="wrong output with <b>causal</b>",
        condition="only with causal",
        count=2,
        case=first,
        members=[first.id, second.id],
    )
    tab = show([*cases, ("finding", finding.to_json())])
    assert "wrong output with <b>causal</b>" in tab.inner_text("#findings")
    tab.locator("#findings button", has_text="List all 2").first.click()
    assert second.id in tab.inner_text("#cases")
    assert cases[0].id + "\n" not in tab.inner_text("#cases")


def test_every_section_shows_the_reports(tab):
    assert tab.inner_text("h1") == "12 failed, 24 passed"
    assert "head_dim not a multiple of 16, and causal: 12 of 12 failures" in tab.inner_text("#groups h3")
    assert tab.locator("#grids h3").all_inner_texts() == ["A100 (sm80) bin/k.exe", "H100 (sm90) bin/k.exe"]
    assert tab.locator("#grids button").all_inner_texts()[:6] == ["1/2"] * 3 + ["2"] * 3
    assert tab.locator("#skips td").all_inner_texts() == ["narrow_heads", "12", "too wide"]
    assert tab.locator("#margins td").first.inner_text() == "0.72"
    assert tab.locator("#speed polyline").count() == 2 * 3
    pixel = "(canvas, x) => [...canvas.getContext('2d').getImageData(canvas.width * x, 2, 1, 1).data]"
    seen, extra = (tab.locator("#groups canvas").evaluate(pixel, x) for x in (0.25, 0.75))
    assert (seen[2] > seen[0], extra[0] > extra[2]) == (True, True)


def test_the_reproducer_is_copied(tab):
    tab.click("#groups >> text=Copy")
    tab.get_by_role("button", name="Copied").wait_for()
    copied = tab.evaluate("navigator.clipboard.readText()").split()
    assert (copied[0], FmhaArgs.from_flags(copied[1:])) == (
        "bin/k.exe",
        FmhaArgs(12, head_dim=40, causal=True),
    )


def test_words_outcomes_and_cells_filter_every_section(tab):
    tab.fill("#filter", "H100 s12 -causal")
    tab.get_by_text("4 of 48 cases").wait_for()
    assert (tab.locator("#groups").is_hidden(), tab.locator("#grids table").count()) == (True, 1)
    tab.fill("#filter", "(nothing[")
    tab.get_by_text("No case matches").wait_for()
    tab.fill("#filter", "")
    tab.click("#chips >> text=mismatch")
    tab.get_by_text("12 of 48 cases").wait_for()
    tab.locator("#grids button").first.click()
    tab.click("#cases summary")
    tab.locator("#cases >> text=also sees key 1").wait_for()
    assert tab.locator("#cases .case").count() == 1


def test_a_long_list_is_drawn_a_part_at_a_time(tab):
    assert tab.locator("#cases .case").count() == 25
    tab.click("text=Show more (23 left)")
    assert tab.locator("#cases .case").count() == 48


def test_a_test_that_failed_outside_of_its_cases_makes_the_page_red(show):
    tab = show([result(FmhaArgs()), "test_it.py::test_own_check"])
    assert (tab.inner_text("h1"), "test_own_check" in tab.inner_text(".notice")) == (
        "1 failed, 1 passed",
        True,
    )


def test_the_shrunk_case_hints_and_coverage_are_shown(show):
    large, decode = (
        FmhaArgs(512, causal=True),
        FmhaArgs(4096, seq_len_q=1, softcap=1.0, layout="separate_q_k_v"),
    )
    small = result(FmhaArgs(2, causal=True), "mismatch", diagnosis=DIAGNOSIS)
    hinted = [result(FmhaArgs(s), "mismatch", hint="declare tf32") for s in (3, 4)]
    line = ("shrunk", {"of": large.id, "finished": True, "case": small.to_json()})
    tab = show([result(large, "mismatch"), line, result(decode), *hinted])
    assert tab.inner_text("h1") == "3 failed, 1 passed"
    assert [part in tab.inner_text("#shrunk") for part in (small.id, "also sees key 1")] == [True, True]
    assert "2 failures with the hint: declare tf32" in tab.locator("#groups h3").first.inner_text()
    assert "unconfirmed" in tab.inner_text("#groups .evidence")
    assert tab.locator("#coverage [title^='softcap, long decode']").inner_text() == "1"
    regimes, features = (
        text.partition(": ")[2].split(", ") for text in tab.locator(".gaps").all_inner_texts()
    )
    assert ("prefill" in regimes, "long decode" in regimes) == (True, False)
    assert ("causal" in features, "softcap" in features) == (True, False)


def test_one_shard_is_never_green(show):
    case = FmhaArgs()
    tab = show(
        [("shard", {"number": 1, "of": 2, "split": "a", "total": 2, "tests": [case.id]}), result(case)]
    )
    assert tab.inner_text("h1") == "Part of a run: 1 passed, none failed"
    assert (tab.get_attribute("h1", "class"), "shard 2/2" in tab.inner_text(".notice")) == ("idle", True)


def test_among_several_gpus_the_reproducer_names_its_own(show):
    tab = show(
        [result(FmhaArgs(s), way, device_uuid=f"GPU-{s}") for s, way in enumerate(["passed", "crash"])]
    )
    assert tab.inner_text(".command pre").startswith("CUDA_VISIBLE_DEVICES=GPU-1 bin/k.exe -fp16 ")


def test_text_from_kernels_and_rules_is_only_text(show):
    text = "</script><!--<script><b id=made>$data ${x} &amp; \u2028'\""
    diagnosis = {"cause": text, "lines": [text], "maps": [{"kind": text, "title": text, "rows": [text]}]}
    everywhere = dict.fromkeys(("kernel", "device", "message", "output", "test"), text) | {"warnings": [text]}
    step = {"rule": text, "effect": "skip", "reason": text}
    tab = show(
        [
            result(FmhaArgs(1), "crash", diagnosis=diagnosis, **everywhere),
            result(FmhaArgs(2), "skipped", rules=[step], **everywhere),
            result(FmhaArgs(3), metrics={"margin": float("nan")}, **everywhere),
        ]
    )
    assert (tab.locator("#made").count(), tab.locator("script").count()) == (0, 2)
    for selector in (".finding", "#skips button", ".notice", "#groups details pre"):
        assert tab.locator(selector).first.text_content() == text
