"""Start pytest with our plugins, and answer the runner's requests until it ends the session."""

from __future__ import annotations

import faulthandler
import inspect
import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any, Generator

import pytest

from . import device
from .batch import run_batch
from .collection import Collection
from .gates import Gates, reads_worker_id
from .link import Message, RunnerLink
from .nodes import Nodes
from .packing import packed
from .playback import Playback
from .recording import REPORTING_HOOKS, Recording
from .roles import SessionRole
from .running import ItemRunner
from .verdict import first_line


def serve(settings_file: str) -> int:
    settings = json.loads(Path(settings_file).read_bytes())
    link = RunnerLink(settings["socket"], settings["output"])
    faulthandler.enable(link.output_fd)
    signal.signal(settings["dump_signal"], signal.SIG_DFL)
    faulthandler.register(settings["dump_signal"], link.output_fd, chain=True)
    sys.argv = [str(Path(pytest.__file__).with_name("__main__.py")), *settings["arguments"]]
    status = int(pytest.main(settings["arguments"], _Conversation(settings, link).plugins))
    faulthandler.enable(link.output_fd)  # for a crash as Python exits
    return status


class _Conversation:
    """A request's `do` names a method that begins with `_do_`. What that returns is the reply.

    The first message is a greeting. `main` sends it before collection, and the others after it.
    """

    def __init__(self, settings: Message, link: RunnerLink) -> None:
        self._settings = settings
        self._link = link
        self._role = SessionRole(settings, link)
        self._imports = os.environ.get("NPUFLOW_IMPORTS")
        self._variables = device.CardVariables(settings["card_variables"])
        self._collection = Collection(settings, link)
        self._recording = Recording()
        self._runner = ItemRunner(link, self._collection, self._recording, self._variables)
        self.plugins: list[object] = [self._collection.deferral] if settings["defers"] else []
        self.plugins += (self._role, self._collection, self._recording, self._runner, self)
        self._next_step = ""
        self._has_collected = False
        self._loops: list[Any] = []
        self._explained_failures = 0
        self._has_told_stop = False

    def pytest_load_initial_conftests(self) -> None:
        self._link.share_capture()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self._session, self._config = session, session.config
        self._role.set_up_terminal(session.config)
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        role, config = self._role, self._config
        self._gates, session.items = Gates(config), []  # which pytest 7 lacks until it collects
        self._options = role.options(config)
        if self._settings["defers"] and self._options["is_narrowed"]:
            config.pluginmanager.unregister(self._collection.deferral)
        if role.is_main:
            self._nodes = Nodes(config, role.xdist_count, self._settings["basetemp"])
            self._playback = Playback(self._settings["name"], session, self._nodes, self._link)
            self._link.send({**self._state(), "variables": role.variables_for_workers()})
            self._answer()
        else:
            self._recording.stand_in_for_the_terminal()
            self._recording.stand_in_for_junit()
        config.option.maxfail = 0  # a file that cannot be collected fails alone
        return self._next_step == "control" or None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        self._loops += self._gates.take_loops()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._variables.is_guarding = False
        if self._next_step != "control":
            self._collection.index(session.items)
            self._note_imports()  # a test may crash
            self._link.send(self._found())
        if self._role.name == "worker" and not self._role.xdist_count:
            self._gates.leave_to_the_controller(REPORTING_HOOKS)
        self._answer()
        self._note_imports()
        if not self._role.is_main:
            # The controller judges the tests. Any other failure here is a gate's.
            errors = sum("error" in each for each in self._collection.uncollected)
            session.testsfailed -= min(session.testsfailed, errors + self._explained_failures)
        elif self._runner.interruption:
            raise self._runner.interruption
        elif self._next_step != "end":
            raise session.Interrupted(self._next_step)
        elif session.shouldfail:
            raise session.Failed(session.shouldfail)
        elif session.shouldstop:
            raise session.Interrupted(session.shouldstop)
        return True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        output = getattr(self._config, "workeroutput", {})
        output.update(exitstatus=int(exitstatus), shouldfail=False, shouldstop=False)
        yield
        has_threads = sum(not thread.daemon for thread in threading.enumerate()) > 1
        self._link.send({"farewell": {"output": packed(output), "has_threads": has_threads}})

    def _answer(self) -> None:
        """Until a request says which step is next."""
        self._next_step = ""
        while not self._next_step:
            request = self._link.receive()
            reply = getattr(self, f"_do_{request.pop('do')}")(**request)
            if reply is not None:
                self._link.send(reply)

    def _state(self) -> Message:
        items, is_parallel = self._session.items, bool(self._role.xdist_count)
        is_touched = device.is_touched()
        is_judge = self._settings["lists"] and not is_parallel
        return {
            "options": self._options,
            "gate": self._gates.reason(items, self._loops) if is_judge else "",
            "is_touched": is_touched,
            "fills_card": is_touched and device.may_hold_much(),
            "keeps_cards": is_touched or (self._role.is_main and self._gates.may_use_cards()),
            "has_seen_cards": self._variables.was_read,
        }

    def _found(self) -> Message:
        items, events = self._session.items, self._recording.take()
        found = {**self._state(), "uncollected": self._collection.uncollected}
        if self._settings["lists"]:
            found.update(self._collection.describe(items), **events)
            found["has_own_loop"] = bool(self._loops) and not self._role.xdist_count
            found["reads_worker_id"] = reads_worker_id(self._config, items)
        return found

    def _do_collect(self) -> None:
        """The reply comes when the collection has ended."""
        self._next_step, self._has_collected = "collect", True

    def _do_control(self) -> None:
        self._next_step = "control"
        self._gates.take_loops()

    def _do_add_node(self, name: str, identity: Message) -> Message:
        return {**self._nodes.add(name, identity), "seeds": self._options["seeds"]}

    def _do_node_down(self, name: str, output: str | None, error: str | None) -> None:
        self._nodes.down(name, output, error)

    def _do_begin(self, keys: list[Any] | None, has_workers: bool, **found: Any) -> None:
        """`keys` are the tests that this session will run, if it has collected more."""
        session = self._session
        self._recording.take()
        if has_workers and not self._role.xdist_count:
            self._gates.leave_to_the_workers()
        if keys is not None:
            kept = {id(item) for key in keys for item in self._collection.find(key, by_place=True)}
            session.items = [item for item in session.items if id(item) in kept]
        self._playback.begin(found, has_collected=self._has_collected)
        self._config.option.maxfail = found["max_failures"]

    def _do_play(self, path: str, size: int, is_muted: bool) -> None:
        self._playback.play_file(path, size, is_muted=is_muted)
        if (why := self._why_stop()) and not self._has_told_stop:
            self._has_told_stop = True
            self._link.send({"stop": why})

    def _do_run(self, **order: Any) -> Message:
        failures = self._session.testsfailed
        reply = self._runner.run(self._session, order)
        self._explained_failures += self._session.testsfailed - failures
        return {**reply, "stop": why} if (why := self._why_stop()) else reply

    def _do_run_batch(self, orders: list[Message], until_s: float) -> Message:
        passes = self._settings["passes"]
        return run_batch(orders, until_s, passes, self._link, lambda order: self._do_run(**order))

    def _do_run_freely(self, keys: list[Any]) -> Message:
        return self._runner.run_freely(self._session, self._loops, keys)

    def _do_tear_down(self, key: list[Any] | None) -> Message:
        failures = self._session.testsfailed
        reply = self._runner.tear_down(self._session, key)
        self._explained_failures += self._session.testsfailed - failures
        return reply

    def _do_hide_cards(self) -> None:
        os.environ.update(dict.fromkeys(self._settings["card_variables"], ""))

    def _do_end(self, interruption: str = "") -> None:
        if not (self._role.is_main or self._role.xdist_count):
            self._gates.leave_to_the_controller()
        self._next_step = interruption or "end"

    def _do_hand_over(self) -> None:
        """Another `main` goes on with the tests, so this one ends as a worker does."""
        self._explained_failures = self._session.testsfailed
        self._role.step_down(self._config)
        self._do_end()

    def _do_leave(self) -> None:
        """End with no word on the session, since it was none."""
        self._note_imports()
        try:
            self._config._ensure_unconfigure()
        finally:
            os._exit(0)

    def _why_stop(self) -> str:
        why = self._session.shouldfail or self._session.shouldstop
        return first_line(str(why)) if why else ""

    def _note_imports(self) -> None:
        """A bisect asks for this, to check that the code comes from the commit that it tries."""
        if self._imports:
            # A lazy module must not wake up, and so is not asked for its attribute.
            modules = list(sys.modules.values())
            files = (inspect.getattr_static(module, "__file__", None) for module in modules)
            ours = str(Path(__file__).parent)
            text = "\0".join(f for f in files if isinstance(f, str) and not f.startswith(ours))
            Path(self._imports, str(os.getpid())).write_bytes(os.fsencode(text))
