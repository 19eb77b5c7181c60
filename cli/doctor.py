"""`npuflow doctor`."""

import os
import pwd
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import psutil
from rich.console import Console
from rich.text import Text

from npuflow.devices.card import Card, CardHealth, CardUsage, DeviceChoice
from npuflow.devices.cpus import auto_jobs, usable_cpus, usable_memory_bytes
from npuflow.devices.discovery import check_health, find_cards, read_usage
from npuflow.devices.lock_file import lock_dir
from npuflow.devices.locks import Holder, holders
from npuflow.history.database import (
    BrokenHistoryError,
    HistoryError,
    check_integrity,
    history_path,
)
from npuflow.history.store import recorded_suites
from npuflow.reports.text import size
from npuflow.server.api import Api, api_problem
from npuflow.server.folder import moved_folder_notice
from npuflow.server.settings import API_URL, read_settings
from npuflow.sources.environment import suite_environment
from npuflow.sources.registry import load_suite
from npuflow.suites.errors import MachineError, NpuflowError
from npuflow.suites.frozen import frozen
from npuflow.suites.quantities import split_ids
from npuflow.suites.text import counted, duration, one_line

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


@frozen()
class Diagnosis:
    level: Literal["ok", "note", "problem"]
    text: str
    """For a problem, with its fix."""


def doctor(
    suite: Path | None = None,
    *,
    device: DeviceChoice = "auto",
    card_variable: str | None = None,
    cards: str | None = None,
) -> int:
    """Check the cards, their locks, the Prefect server and the history.

    Takes no card. Exits 3 if it finds a problem.

    Parameters
    ----------
    suite
        Look for cards as a run of this suite would: its kind of card, after its env_script.
    device
        The kind of card.
    card_variable
        For cards of another vendor, the variable that selects them.
    cards
        Physical ids, such as 0,1. By default, every visible card.
    """
    environ, required = dict(os.environ), None
    if suite:
        loaded = load_suite(suite)
        environ, required = suite_environment(loaded, environ), loaded.device
        card_variable = card_variable or loaded.card_variable
    wanted = split_ids(cards)
    present: list[Card] = []

    def check_cards() -> Iterator[Diagnosis]:
        found = find_cards(
            device, wanted, required=required, variable=card_variable, environ=environ
        )
        present.extend(found.cards)
        yield from (Diagnosis("note", notice) for notice in found.notices)
        yield from _healths(present, environ)

    checks: dict[str, Callable[[], Iterator[Diagnosis]]] = {
        "Cards": check_cards,
        "Locks": partial(_locks, present),
        "CPUs": _cpus,
        "Prefect": _prefect,
        "History": _history,
    }
    console = Console(soft_wrap=True)
    problems = 0
    for title, check in checks.items():
        console.print(Text(title, style="bold"))
        for finding in _findings(check):
            level = (f"  {finding.level:<8} ", _STYLES[finding.level])
            console.print(Text.assemble(level, one_line(finding.text, 1000)))
            problems += finding.level == "problem"
    console.print(Text(f"Found {counted(problems, 'problem')}." if problems else "No problems."))
    return MachineError.exit_code if problems else 0


def _findings(check: Callable[[], Iterator[Diagnosis]]) -> Iterator[Diagnosis]:
    """One check's failure does not keep the others from being made."""
    try:
        yield from check()
    except BrokenHistoryError as error:
        yield Diagnosis("problem", f"{error} Move it away, and a new history begins.")
    except (NpuflowError, HistoryError) as error:
        yield Diagnosis("problem", str(error))


def _healths(cards: list[Card], environ: Mapping[str, str]) -> Iterator[Diagnosis]:
    with ThreadPoolExecutor(len(cards) + 1) as pool:  # so that hung queries time out together
        usages = pool.submit(read_usage, cards, environ)
        healths = pool.map(partial(check_health, environ=environ), cards)
        for card, health in zip(cards, healths, strict=True):
            yield _health(card, health, usages.result().get(card.id))


def _health(card: Card, health: CardHealth, usage: CardUsage | None) -> Diagnosis:
    logical = "" if card.logical_id == card.id else f", logical id {card.logical_id}"
    name, detail = f"Card {card.id} ({card.kind}{logical})", health.detail.rstrip(".")
    memory = f" {size(usage.free_bytes)} of {size(usage.total_bytes)} is free." if usage else ""
    if card.device == "other":
        return Diagnosis("note", f"{name}: no tool checks it. Give the suite a `probe`.")
    if health.state == "ok":
        return Diagnosis("ok", f"{name}: {detail or 'a slot on the CPU'}.{memory}")
    if health.state == "degraded":
        return Diagnosis("note", f"{name} works, but {detail}.{memory}")
    if health.state == "sick":
        fix = "Have it reset, and leave it out with --cards until then."
        return Diagnosis("problem", f"{name} is sick: {detail}. {fix}")
    fix = "Check that the vendor's tool works for this user."
    return Diagnosis("problem", f"{name} is of unknown health: {detail}. {fix}")


def _locks(cards: list[Card]) -> Iterator[Diagnosis]:
    held = {card.id: holders(card.key) for card in cards}
    free = [card for card, holding in held.items() if not holding]
    yield Diagnosis("ok", f"They are in {lock_dir()}. Free cards: {', '.join(free) or 'none'}.")
    yield from (_holding(card, holder) for card, holding in held.items() for holder in holding)


def _holding(card: str, holder: Holder) -> Diagnosis:
    user = f"user {holder.uid}"
    with suppress(KeyError):
        user = pwd.getpwuid(holder.uid).pw_name
    slot = f", slot {holder.slot + 1} of {holder.slots}," if holder.slots > 1 else ""
    text = (
        f"Card {card}{slot} is held by {holder.owner} ({user}, pid {holder.pid}, "
        f"priority {holder.priority}) for {duration(max(holder.held_s, 0))}."
    )
    try:
        status = psutil.Process(holder.pid).status()
    except psutil.Error:
        status = psutil.STATUS_ZOMBIE
    if status == psutil.STATUS_STOPPED:
        return Diagnosis("problem", f"{text} It is stopped: `kill -CONT {holder.pid}`, or end it.")
    if status == psutil.STATUS_ZOMBIE:
        return Diagnosis(
            "note",
            f"{text} That process is in another container, or is gone and left a command behind: "
            f"`fuser -v {lock_dir()}/*.lock` shows it.",
        )
    return Diagnosis("note", text)


def _cpus() -> Iterator[Diagnosis]:
    share = f"{counted(usable_cpus(), 'CPU')} and {size(usable_memory_bytes())} of memory"
    yield Diagnosis("ok", f"This process may use {share}, so --jobs auto is {auto_jobs()}.")


def _prefect() -> Iterator[Diagnosis]:
    notices: list[str] = []
    settings = read_settings(notices.append)
    yield from (Diagnosis("note", notice) for notice in notices)
    if not settings.get(API_URL):
        yield Diagnosis("ok", f"{API_URL} is not set, so npuflow starts a server of its own.")
        if moved := moved_folder_notice():
            yield Diagnosis("note", moved)
        return
    with Api(settings) as api:
        if problem := api_problem(api):
            raise MachineError(f"{problem}.")
        yield Diagnosis("ok", f"{api.shown_url} answers.")


def _history() -> Iterator[Diagnosis]:
    path = history_path()
    check_integrity()
    suites = recorded_suites()
    folder = next(parent for parent in path.parents if parent.exists())
    writable = folder.is_dir() and all(os.access(p, os.W_OK) for p in (folder, path) if p.exists())
    if not writable:
        fix = "Check its permissions, or set NPUFLOW_HOME to another folder."
        yield Diagnosis("problem", f"{path} cannot be written. {fix}")
    else:
        cases = counted(sum(suite.cases for suite in suites), "case")
        keys = counted(len({suite.key for suite in suites}), "suite")
        yield Diagnosis("ok", f"{path} has {f'{cases} of {keys}' if suites else 'no runs yet'}.")
    for aside in sorted(path.parent.glob(f"{path.name}.broken-*")):
        yield Diagnosis(
            "note", f"{aside} is a broken history that was kept aside. You may delete it."
        )
