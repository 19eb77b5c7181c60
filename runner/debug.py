"""`npuflow debug`: build one case and what it needs, then run it on the user's terminal."""

import os
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from npuflow.devices.card import card_env
from npuflow.devices.named_locks import LOCKS_VARIABLE
from npuflow.files.removal import remove
from npuflow.processes.commands import Supervisor
from npuflow.records.events import StageStarted
from npuflow.records.journal import JOURNAL_NAME
from npuflow.records.layout import log_name
from npuflow.records.record import Record
from npuflow.runner.cards.gathering import locked_for
from npuflow.runner.execution.stage import RunContext
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.results.folder import results_folder
from npuflow.runner.results.recorder import Listener
from npuflow.runner.run import run_suite
from npuflow.runner.selection.case_options import build_only, most_cards
from npuflow.runner.setup import RunSetup, set_up
from npuflow.sources.executor import Placement
from npuflow.sources.shell_syntax import guarded, programs, wrapped
from npuflow.suites.case import Case, Stage
from npuflow.suites.errors import InputError, MachineError, NoSuchCaseError
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import Notify, quoted_list
from npuflow.suites.selection import is_named, without_outside_edges
from npuflow.suites.suite import Suite


@frozen()
class Prepared:
    """A case whose build and prerequisites have been carried out."""

    case: Case | None
    """None if the run stopped before the case was listed."""
    setup: RunSetup
    record: Record

    @property
    def is_ready(self) -> bool:
        """Whether its own build passed, and all that it needs."""
        if self.case is None or self.record.stop:
            return False
        cases = self.record.cases
        needed = [name for name in (self.case.id, *self.case.needs) if name in cases]
        return not self.record.failures and all(cases[name].status == "PASS" for name in needed)


def prepare_case(
    target: Path | Suite, name: str, options: RunOptions, listener: Listener, notify: Notify
) -> Prepared:
    """An ordinary run of all that comes before the case's own run, without Prefect or history."""
    found: list[Case] = []
    setups: list[RunSetup] = []

    def before_its_run(cases: Sequence[Case]) -> Sequence[Case]:
        found.extend(case for case in cases if is_named(case, name) and not case.placeholder)
        if len(found) > 1:
            raise InputError(f'"{name}" means {quoted_list([c.id for c in found])}. Name one.')
        if not found:
            return cases
        own = found[0]
        # What comes after the case, such as a fixture's clean-up, would undo what it needs.
        others = [case for case in cases if case is not own and own.id not in case.after]
        return without_outside_edges([*others, build_only(own)] if own.build else others)

    def adjust(setup: RunSetup) -> RunSetup:
        setups.append(setup)
        cases = before_its_run(setup.cases)
        return replace(setup, cases=cases, admit=lambda new: before_its_run(setup.admit(new)))

    # One folder deeper than a run's results, so that --resume and --rerun-failed pass over it.
    results = options.results or results_folder(None) / "debug"
    changes = {"exact_filter": [name], "no_history": True, "results": results}
    try:
        run = run_suite(
            target, options.model_copy(update=changes), FlowLink(), listener, notify, adjust=adjust
        )
    except NoSuchCaseError as error:
        raise NoSuchCaseError(str(error).replace("--exact-filter ", "")) from None
    finally:
        if not options.results and not (results / JOURNAL_NAME).exists():
            remove(results.parent)
    if not found and not run.record.stop and not run.record.failures:
        raise NoSuchCaseError(f'"{name}" names no case. `npuflow list` shows the names.')
    return Prepared(found[0] if found else None, setups[0], run.record)


def run_on_terminal(
    prepared: Prepared, priority: int, wrapper: str | None, shell: bool, notify: Notify
) -> int:
    """Run the case's own commands under its locks, with no timeout. Return their exit code."""
    case, setup = prepared.case, prepared.setup
    assert case
    stage = Stage.RUN if case.run or not case.verify else Stage.VERIFY
    commands = [step.command for step in case.steps(stage)]
    if not commands and not shell:
        raise InputError(f'Case "{case.id}" only builds. Add --shell to look at what it built.')
    if wrapper and commands:
        commands = wrapped(commands, wrapper)

    with locked_for(case, setup.cards, setup.pools.slots, priority, notify) as (cards, fds):
        variables = card_env(cards) if cards else {}
        variables |= {LOCKS_VARIABLE: ",".join(case.locks)} if case.locks else {}
        placement = Placement(cast(Supervisor, None), cards, env=variables)  # we start it ourselves
        context = RunContext(setup.suite, prepared.record.folder, {}, 0.0)
        log = log_name(case.id, stage, 1)
        started = StageStarted(at_s=0.0, case=case.id, stage=stage, attempt=1, log=log)
        request = context.request(case, started, placement)
        request.work_dir.parent.mkdir(exist_ok=True)  # a run that built nothing leaves none
        request.make_work_dir()
        environ = setup.environ if cards else setup.cpu_environ
        env = {**environ, **request.env, "PWD": str(case.cwd)}
        if case.entry:
            env |= setup.executors[case.entry].variables(case, placement)
        where = f"on card {env['NPUFLOW_CARD']}" if cards else "with no card"
        notify(f'"{case.id}" is {where}, in {case.cwd}. Its work folder is {request.work_dir}.')
        checks = [step.command for step in case.verify] if stage is Stage.RUN else []
        if shell:
            for command in commands:
                notify(f"Its command is: {_to_paste(command)}")
            for command in checks:
                notify(f"Its verify stage is: {_to_paste(command)}")
            notify("Leave this shell with `exit` to give the card back.")
            return _call([os.environ.get("SHELL") or "bash"], case.cwd, env, fds)
        for command in commands:
            notify(f"Running: {command}")
            if rc := _call([*setup.suite.shell, guarded(command)], case.cwd, env, fds):
                return rc
        if checks and not wrapper:
            notify("The verify stage was left out. Add --shell to run that too.")
    return 0


def run_on_all_cards(
    suite: Suite, command: Sequence[str], options: RunOptions, notify: Notify
) -> int:
    """Run a command on the user's terminal, with the cards that a run of the suite would have."""
    setup = set_up(suite, options, notify, count_only=False)
    case = replace(suite.cases[0], cards=most_cards(len(setup.cards), options))
    with locked_for(case, setup.cards, 1, options.priority, notify) as (cards, fds):
        env = {**setup.environ, **case.env, **card_env(cards), "PWD": str(case.cwd)}
        return _call(command, case.cwd, env, fds)


def _to_paste(command: str) -> str:
    """A `cd` must not outlast its command, since the next one starts in the case's folder."""
    return f"({command})" if any(each.word == "cd" for each in programs(command)) else command


def _call(argv: Sequence[str], cwd: Path, env: Mapping[str, str], fds: Sequence[int]) -> int:
    """Ctrl-C belongs to the debugger. The locks last as long as any process that inherits them."""
    numbers = (signal.SIGINT, signal.SIGQUIT)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        rc = subprocess.run(argv, cwd=cwd, env=env, pass_fds=fds).returncode
    except OSError as error:
        raise MachineError(f"{shlex.join(argv)} could not start: {error}.") from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return rc if rc >= 0 else 128 - rc
