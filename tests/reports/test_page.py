"""report.html, in a real browser."""

import pytest
from real_browser import chromium
from staged_runs import StagedRun, planned, play, random_cases

from npuflow.records import events as ev
from npuflow.records.events import Ending, Outcome
from npuflow.reports.writer import write_reports
from npuflow.scheduling.workload import Estimate

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror='window.injected=1'>\"&amp;<!--"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser):
    """Fails the test if the page raises, or loads anything but files."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda r: r.url.startswith("file:") or problems.append(r.url))

    def open_report(run):
        write_reports(run.record())
        page.goto((run.folder / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert problems == []


@pytest.fixture
def page(open_report, tmp_path):
    """On its one card, `quick` runs for 0-2 s, MARKUP for 2-8 s and `slow` for 10-20 s."""
    cases = [planned(name, "r", estimate=Estimate(run_s=1)) for name in ("quick", MARKUP)]
    cases.append(planned("slow", "br", estimate=Estimate(1, 1)))
    run = StagedRun(tmp_path, cases, suite=MARKUP, predicted_s=3.0)
    run.stage("quick", "run", 0, 2, card="0").ended("quick", 2)
    run.stage(MARKUP, "run", 2, 8, Ending.FAILED, card="0", output=f"<b>{MARKUP}".encode())
    run.ended(MARKUP, 8, Outcome.FAILED).add(ev.Notice(at_s=9, message=MARKUP))
    run.stage("slow", "build", 0, 10).stage("slow", "run", 10, 20, card="0").ended("slow", 20)
    return open_report(run.finish())


def names(page):
    return page.eval_on_selector_all("tr.row .name > span", "all => all.map(own => own.title)")


def point_at(page, share):
    """Move to the first lane, at a share of its width."""
    page.locator("canvas").scroll_into_view_if_needed()
    box = page.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + 55 + share * (box["width"] - 100), box["y"] + 38)


def picture(page):
    page.evaluate("new Promise(requestAnimationFrame)")
    return page.evaluate("document.querySelector('canvas').toDataURL()")


def test_failures_come_first_and_markup_stays_text(page):
    assert page.locator("h2").first.inner_text().startswith("Failures")
    assert page.inner_text(".failure summary b") == MARKUP
    assert page.inner_text(".failure pre") == f"<b>{MARKUP}"
    assert page.title() == f"Failed · {MARKUP} · npuflow"
    point_at(page, 0.25)
    assert page.inner_text("#tooltip b") == MARKUP
    page.click("#plan a.case >> nth=2")
    assert names(page) == [MARKUP]
    assert page.locator("img").count() == 0
    assert page.evaluate("window.injected") is None


def test_cases_can_be_searched_filtered_and_sorted(page):
    assert names(page) == [MARKUP, "quick", "slow"]
    page.click("#cases th >> text=Run")
    assert names(page) == ["slow", MARKUP, "quick"]
    page.click("#cases th >> text=Run")
    assert names(page) == ["quick", MARKUP, "slow"]
    page.click("button[data-outcome=passed]")
    assert names(page) == ["quick", "slow"]
    page.fill("#search", "SLO")
    assert names(page) == ["slow"]


def test_a_bar_leads_to_its_case_and_the_case_to_its_log(page):
    point_at(page, 0.45)
    assert page.inner_text("#tooltip b") == "Idle: waiting for a build"
    point_at(page, 0.25)
    page.mouse.down()
    page.mouse.up()
    assert names(page) == [MARKUP]
    log = page.eval_on_selector("tr.detail a", "link => link.href")
    assert log.endswith("/logs/3.log")
    page.click("text=Show in the timeline")
    point_at(page, 0.7)
    assert page.inner_text("#tooltip b") == MARKUP


def test_the_timeline_zooms_and_shows_the_critical_path_and_the_plan(page):
    whole = picture(page)
    point_at(page, 0.6)
    page.mouse.down()
    point_at(page, 0.9)
    page.mouse.up()
    point_at(page, 0.05)
    assert page.inner_text("#tooltip b") == "slow"
    page.click("#fit")
    assert picture(page) == whole
    page.click("#critical")
    assert picture(page) != whole
    assert page.locator("#path a.case").all_inner_texts() == ["slow", "slow"]
    page.click("[data-view=plan]")
    point_at(page, 0.125)
    assert page.inner_text("#tooltip b") == "slow"


def test_a_large_run_keeps_the_document_small_and_every_case_in_reach(open_report, tmp_path):
    cases = random_cases(1500, seed=1, edges=0.02)
    run = StagedRun(tmp_path, cases, cards=tuple("0123"), jobs=8)
    page = open_report(play(run, seed=1, failing=0.1))
    assert page.locator("*").count() < 6000
    page.click("#more")
    assert page.inner_text("#shown") == "250 of 1,500 shown."
    page.fill("#search", "shape_1499")
    assert names(page) == [cases[-1].name]


def test_a_run_killed_before_its_first_stage_says_so(open_report, tmp_path):
    page = open_report(StagedRun(tmp_path, [planned("a")]))
    assert "killed" in page.inner_text(".alert")
    page.click("tr.row")
    assert page.inner_text("tr.detail p") == "a: not run"
