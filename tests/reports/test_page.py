"""report.html, in a real browser."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from real_browser import chromium
from staged_runs import (
    StagedRun,
    bad_night,
    planned,
    play,
    random_cases,
    red_night,
    sampled_run,
    tiny_tests,
)

from npuflow.records import events as ev
from npuflow.records.outcomes import Ending, Outcome
from npuflow.reports.writer import write_reports
from npuflow.scheduling.workload import Estimate

pytestmark = pytest.mark.slow

OURS = ("file:", "http://127.0.0.1:")
MARKUP = "</script><img src=x onerror='window.injected=1'>\"&amp;<!--"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser):
    """Fails the test if the page raises, or loads anything from elsewhere."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda r: r.url.startswith(OURS) or problems.append(r.url))

    def open_report(run):
        write_reports(run.record() if isinstance(run, StagedRun) else run)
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
    page.click("tr.row")
    assert page.inner_text("tr.detail code").endswith(f"--exact-filter {cases[-1].name}")


def test_a_run_killed_before_its_first_stage_says_so(open_report, tmp_path):
    page = open_report(StagedRun(tmp_path, [planned("a")]))
    assert "killed" in page.inner_text(".alert")
    page.click("tr.row")
    assert page.inner_text("tr.detail p") == "a: not run"


@pytest.fixture
def night(open_report, tmp_path):
    return open_report(bad_night(tmp_path))


def focused(page):
    return page.evaluate("document.activeElement.innerText")


def test_tab_passes_through_the_table_and_keys_open_its_rows(page):
    page.focus("tr.row")
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    assert page.inner_text("tr.detail p") == "quick"
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    assert page.evaluate("!document.activeElement.closest('#cases')")


def test_keys_zoom_and_pan_the_timeline_and_lead_from_a_bar_to_its_case(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        picture(page)
        return page.inner_text("#window")

    page.focus("canvas")
    assert press("+").startswith("10.0 s from 5.0 s")
    assert press("ArrowRight", "ArrowRight", "ArrowLeft").startswith("10.0 s from 7.0 s")
    press("0", "n", "n")
    assert page.inner_text("#tooltip b") == MARKUP
    press("ArrowDown", "Enter")
    assert names(page) == ["slow"] and "slow" in focused(page)


def test_a_located_case_stays_in_view_however_far_one_zooms(open_report, tmp_path):
    run = StagedRun(tmp_path, [planned("late", "br")]).stage("late", "build", 0, 1)
    page = open_report(run.ran("late", 99, 100).finish())
    page.click("tr.row")
    page.click("text=Show in the timeline")
    page.eval_on_selector("[aria-label='Zoom in']", "own => [...'12345678'].map(() => own.click())")
    point_at(page, 0.5)
    assert page.inner_text("#tooltip b") == "late"


def test_every_case_has_its_command_and_a_blocked_one_links_to_the_cause(night):
    for name in ("shaky", "model"):
        night.fill("#search", name)
        night.click("tr.row")
        command = night.inner_text("tr.detail code")
        assert command == f"npuflow run /suites/kernels --exact-filter {name}"
    night.click("tr.detail a")
    assert names(night) == ["kernels/add"]
    assert "'Block' was not declared" in night.inner_text("tr.detail pre")


def test_failures_are_grouped_and_come_with_their_history_and_inner_tests(night):
    shared, gtest = night.locator(".failure").all_inner_texts()
    assert shared.startswith("3 failed") and "This blocked fused, model." in shared
    assert "Failing since commit bbbbbbbbbbbb; last good commit aaaaaaaaaaaa" in gtest
    assert "Add.Large\texpected 4, got 5" in gtest
    night.click("text=Show them in the table")
    assert names(night) == ["kernels/add", "kernels/mul", "kernels/softmax"]
    assert "on main with uncommitted changes" in night.inner_text(".facts")
    assert "latency_us\t52.5\t40" in night.inner_text("#metrics")


def test_the_total_is_what_the_user_waited_and_every_log_has_a_live_link(night, tmp_path):
    assert night.inner_text(".tiles strong") == "47.0 s"
    night.eval_on_selector_all("tr.row", "all => all.map(own => own.click())")
    links = night.eval_on_selector_all("a.log", "all => all.map(own => own.href)")
    assert set(links) == {log.as_uri() for log in (tmp_path / "logs").iterdir()}


def test_the_search_and_the_order_survive_a_visit_to_a_log(night):
    night.fill("#search", "small passed")
    night.click("#cases th >> text=Case")
    night.click("#cases th >> text=Case")
    night.click("tr.row")
    night.click("tr.detail a.log")
    night.go_back()
    night.reload()
    assert names(night) == ["small2", "small1", "small0"]
    assert night.input_value("#search") == "small passed"
    assert night.locator("tr.detail").count() == 1


def test_search_matches_outcomes_and_tags_and_puts_an_exact_name_first(night):
    for words, found in {
        "flaky": ["shaky"],
        "comm": ["allreduce"],
        "kernels/add": ["kernels/add", "fused"],
    }.items():
        night.fill("#search", words)
        assert names(night) == found
    night.click("#cases th >> text=Case")
    assert names(night) == ["kernels/add", "fused"]


def test_a_wide_run_is_on_each_of_its_cards_and_shared_runs_lie_side_by_side(night):
    night.locator("canvas").scroll_into_view_if_needed()
    box, seen = night.locator("canvas").bounding_box(), []
    for y in range(30, 125, 5):
        night.mouse.move(box["x"] + 0.45 * box["width"], box["y"] + y)
        seen += night.locator("#tooltip:visible b").all_inner_texts()
    assert list(dict.fromkeys(seen)) == ["allreduce", "small0", "small1", "small2"]
    assert seen.count("allreduce") > 2 * seen.count("small0")


def test_a_narrow_window_shows_a_long_name_in_full(open_report, tmp_path):
    name = "tests/" + "a_very_long_name_" * 8
    run = StagedRun(tmp_path, [planned(name, "r")]).ran(
        name, 0, 1, Ending.FAILED, output=b"x" * 500
    )
    page = open_report(run.finish())
    page.set_viewport_size({"width": 380, "height": 700})
    page.click("tr.row")
    overflowing = "all => all.filter(own => own.scrollWidth > own.clientWidth).length"
    assert page.eval_on_selector_all("html, .name, #cases .scroll, .failure", overflowing) == 0


def test_a_served_log_is_read_in_the_page_and_back_closes_it(night, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            night.goto(f"http://127.0.0.1:{server.server_port}/report.html?q=gtest")
            night.click("text=prepare~.log")
            night.wait_for_selector("dialog pre:text-is('this is prepare~.log')")
            night.go_back()
            night.wait_for_selector("dialog", state="hidden")
            assert names(night) == ["gtest"]
        finally:
            server.shutdown()


def test_a_red_night_is_read_by_keyboard_from_its_problems_to_their_cases(open_report, tmp_path):
    page = open_report(red_night(tmp_path, shapes=1))
    assert page.inner_text("#failures h2") == "Failures 3 problems in 60 failed cases"
    last = page.locator(".failure").last
    assert "only with dtype=bf16 and n > 1024" in last.inner_text()
    last.locator("summary").press("Enter")
    rows = [row.split() for row in last.locator(".grid tr").all_inner_texts()]
    assert rows[1] == ["n", "bf16", "fp16", "fp32"]
    assert rows[6:8] == [["1024", "✓", "✓", "✓"], ["2048", "✗", "✓", "✓"]]

    last.locator("text=Show them in the table").press("Enter")
    assert len(names(page)) == 3 and page.inner_text("#filters") == "problem 3 ✕"
    page.fill("#search", "kernel image")  # words of another problem's message
    assert page.inner_text("#shown") == "48 of 48 shown."
    page.press("button[data-outcome=passed]", "Enter")
    assert page.locator("#filters button").all_inner_texts() == [
        "with “kernel image” ✕",
        "passed ✕",
    ]
    page.press("#filters button", "Enter")
    page.keyboard.press("Enter")
    assert page.inner_text("#shown") == "50 of 168 shown."

    def branches():
        return [row.split()[:3] for row in page.locator("#branches .branch").all_inner_texts()]

    assert branches()[:2] == [["tests", "60", "168"], ["vision", "48", "96"]]
    assert branches()[2][0] == "test_layout.py"
    page.press("[data-order=time]", "Enter")
    page.press("#branches summary:has-text('attention')", "Enter")
    page.wait_for_selector("#branches >> text=test_backward")
    assert ["test_forward", "3", "24"] in branches() and branches()[2][0] == "attention"
    page.press(".branch:has-text('test_forward') a.red", "Enter")
    assert len(names(page)) == 3 and "test_forward" in page.inner_text("#filters")


def test_a_test_inside_a_bundle_has_its_row_and_its_place(open_report, tmp_path, monkeypatch):
    monkeypatch.setattr("npuflow.reports.observation.MOST_APART", 100)
    monkeypatch.setattr("npuflow.reports.bundles._BUNDLES", 1)
    page = open_report(tiny_tests(tmp_path, 2000, slots=8))
    name = "tests/ops0/test_op3.py::test_shape4[bf16-49]"
    page.fill("#search", name)
    page.click("tr.row")
    assert page.inner_text("tr.detail code").endswith(f"--exact-filter '{name}'")
    page.click("text=Show in the timeline")
    page.keyboard.press("p")
    assert page.inner_text("#tooltip b").startswith("tests/ops0/test_op3.py::test_shape4")
    assert "1 more" in page.inner_text("#tooltip b") and "slot 3" in page.inner_text("#tooltip")


def test_many_slots_are_one_block_with_the_memory_of_their_card_below(open_report, tmp_path):
    page = open_report(sampled_run(tmp_path, slots=16, busy=0.05, size=64))
    page.locator("canvas").scroll_into_view_if_needed()
    box = page.locator("canvas").bounding_box()
    assert box["height"] < 650
    page.mouse.move(box["x"] + 0.49 * box["width"], box["y"] + 285)
    assert page.inner_text("#tooltip b") == "32.0 GiB of 80.0 GiB in use"
    assert "It worked 80% of the time." in page.inner_text("#tooltip")
    page.click("#device a.case")
    assert names(page) == ["tests/test_gemm.py::test_gemm[5]"]
    assert "3.0 GiB" in page.inner_text("tr.row")
