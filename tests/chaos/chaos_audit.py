"""Hold a round's reports against its ledger, which npuflow neither writes nor reads."""

import json
from collections import Counter
from xml.etree import ElementTree

from chaos_plan import ALWAYS_FAILING, STAGES
from chaos_suite import plain


def audit(played):
    """Yield each problem, which begins with its kind."""
    out = played.suite / "out"
    if "Traceback" in (played.folder / "said").read_text():
        yield "crash: npuflow printed a traceback"
    ledger = played.ledger()
    for what, case, _, card in ledger:
        if what == "overlap":
            yield f"overlap: {case} started on card {card} while another had its card or name"
    if not (out / "report.json").exists():
        yield f"lost result: exit {played.exit_code} and no report"
        return
    report = json.loads((out / "report.json").read_text())
    for result in report["results"]:
        result["example"] = plain(result["example"])
    results = {result["example"]: result for result in report["results"]}
    if sorted(result["example"] for result in report["results"]) != sorted(played.plan.habits):
        yield "lost result: the report does not list each case once"
        return
    yield from _verdict(played, report, ElementTree.parse(out / "junit.xml"))
    yield from _kept_results(played, results, ledger)
    yield from _quarantines(played, report)
    for case in played.plan.cases:
        yield from _case(played, case, results, ledger[played.first_line :])
        yield from _retries(played, case, results, ledger[played.first_line :], report)


def _verdict(played, report, junit):
    statuses = {result["status"] for result in report["results"]}
    if not_run := {r["example"] for r in report["results"] if r["outcome"] == "not_run"}:
        expected = 3
        widest = max(case.get("cards", 0) for case in played.plan.cases if case["name"] in not_run)
        sick = played.wedged | {entry["card"] for entry in report["benched_cards"]}
        if widest <= len(played.plan.cards) - len(sick):
            yield "lost result: cases were not run, though enough cards were healthy"
    else:
        expected = int("FAIL" in statuses or "PASS" not in statuses)
    red = junit.find(".//failure") is not None or junit.find(".//error") is not None
    if (played.exit_code, report["exit_code"], red) != (expected, expected, bool(expected)):
        kind = "false green" if expected else "false red"
        yield f"{kind}: exit {played.exit_code} where {expected} is right; JUnit is red: {red}"


def _kept_results(played, results, ledger):
    ends = Counter(plain(e["case"]) for e in played.journal() if e["event"] == "case_ended")
    for case, count in (ends - played.may_repeat).items():
        if count > 1:
            yield f"lost result: {case} ended {ends[case]} times"
    for ended, lines in played.snapshots:
        for case, outcome in ended.items():
            if results[case]["outcome"].replace("flaky", "passed") not in (outcome, "leaky"):
                yield f"lost result: {case} was {outcome} before the resume"
            if any(line[1] == case for line in ledger[lines:]):
                yield f"lost result: {case} had ended, and ran again after the resume"


def _quarantines(played, report):
    """Without a probe, two cases that fail on a card and then pass on another do convict it."""
    lapses = len(played.killed) + list(played.plan.habits.values()).count("flaky")
    lapses += len(_out_of_time(played))
    for entry in report["benched_cards"]:
        by_evidence = "passed on another card" in entry["reason"]
        if entry["card"] not in played.wedged and not (by_evidence and lapses > 1):
            yield f"false blame: card {entry['card']} is healthy: {entry['reason']}"


def _out_of_time(played):
    """The cases with an attempt that lasted the round's whole limit, as any can on a slow host."""
    due_s, late = {}, set()
    for event in played.journal():
        if event["event"] == "stage_started":
            due_s[event["case"]] = event["at_s"] + played.plan.timeout_s
        elif event["event"] == "stage_ended" and event["at_s"] >= due_s[event["case"]]:
            late.add(plain(event["case"]))
    return late


def _case(played, case, results, ledger):
    name, habit = case["name"], played.plan.habits[case["name"]]
    result = results[name]
    whole = [(what, stage) for stage in STAGES if stage in case for what in ("start", "ok")]
    lines = [
        (line[0], line[2]) for line in ledger if line[1] == name and line[0] in ("start", "ok")
    ]
    finished = lines[-len(whole) :] == whole
    unmet = [other for other in case.get("needs", ()) if results[other]["status"] != "PASS"]

    if result["status"] == "PASS" and not finished:
        yield f"false green: {name} passed, but its last attempt did not reach its end"
    is_repeated = any(played.may_repeat[other] for other in unmet)
    if unmet and lines and not is_repeated:
        yield f"false green: {name} ran, though {unmet[0]} did not pass"
    if result["outcome"] == "blocked" and not unmet:
        yield f"lost result: {name} was blocked by nothing"
    if result["status"] == "FAIL" and habit not in (*ALWAYS_FAILING, "flaky"):
        lost = played.struck["supervisor killed"] and "supervisor" in result["detail"]
        on_wedged = played.wedged.intersection((result["card"] or "").split(","))
        unprovable = on_wedged and (
            played.plan.diagnosis == "evidence"
            or _is_cleared_by_a_neighbour(name, on_wedged, ledger)
        )
        slow = result["outcome"] == "timed_out" and name in _out_of_time(played)
        no_fixture = unmet and "is_test" in case  # CTest counts that as a failure
        if not (lost or unprovable or slow or no_fixture or name in played.killed):
            yield f"false red: nothing was wrong with {name}: {result['detail']}"


def _is_cleared_by_a_neighbour(name, cards, ledger):
    """A run that starts later and passes clears a shared card, though that fails a moment after."""
    runs = [(what, case) for what, case, _, card in ledger if cards.intersection(card.split(","))]
    later = runs[runs.index(("start", name)) :] if ("start", name) in runs else []
    return any(what == "start" and ("ok", case) in later for what, case in later[1:])


def _retries(played, case, results, ledger, report):
    """A failure stands unless the user asked for a retry, or its card is quarantined."""
    name, sick = case["name"], {entry["card"] for entry in report["benched_cards"]}
    failures, cards = [], []
    for what, _, stage, card in (line for line in ledger if line[1] == name):
        if stage != "verify":  # a verify that fails may be the fault of its run's card
            cards = card.split(",")
        if what == "failed":
            failures.append(cards)
    own = sum(map(sick.isdisjoint, failures))
    unseen = played.restarts  # a runner may die before it hears of a failure
    tests = (each["name"] for each in played.plan.cases if "is_test" in each)
    allowed = case.get("retries", 0) + unseen
    if played.plan.tool == "pytest" and "is_test" in case:  # a failed test may damage its process
        allowed += any(results[test]["status"] == "FAIL" for test in tests)
    if results[name]["status"] == "PASS" and own > allowed:
        yield f"false green: {name} passed, though it had failed on a healthy card"
    is_crowded = any(line[:2] == ["crowded", name] for line in ledger)
    played.struck["out of memory beside others"] += is_crowded
    is_undisturbed = not (failures or played.struck["supervisor killed"] or _out_of_time(played))
    if is_crowded and is_undisturbed and results[name]["outcome"] == "flaky":
        yield f"false blame: {name} is flaky, though it only ran out of memory beside others"
