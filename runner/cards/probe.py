"""Ask whether a card works: the vendor's health query, then the suite's known-good command."""

import asyncio
from collections.abc import Mapping

from npuflow.devices.card import Card
from npuflow.devices.discovery import check_health
from npuflow.processes.commands import Command
from npuflow.records.layout import LOGS, file_name
from npuflow.runner.cards.slots import Slot, placement_on
from npuflow.runner.execution.stage import RunContext
from npuflow.sources.shell import in_shell_of
from npuflow.suites.messages import Notify

PROBE_TIMEOUT_S = 60.0

_NOT_A_COMMAND = (126, 127)  # the shell's codes


async def reported_fault(card: Card, environ: Mapping[str, str]) -> str | None:
    """A tool that hangs or cannot say does so for every card, so it convicts none."""
    health = await asyncio.to_thread(check_health, card, environ)
    return f"its health query found a fault: {health.detail}" if health.state == "sick" else None


async def probe(
    slot: Slot, context: RunContext, environ: Mapping[str, str], notify: Notify
) -> str | None:
    """What is wrong with the slot's card, if anything."""
    suite = context.suite
    if (fault := await reported_fault(slot.card, environ)) or not suite.probe:
        return fault
    log = context.results / LOGS / f"probe~{file_name(slot.card.id)}.log"
    placement = placement_on([slot])
    command = Command(
        suite.probe,
        suite.folder,
        log,
        append=True,
        env=placement.env,
        timeout_s=PROBE_TIMEOUT_S,
        fatal_markers=suite.fatal_markers,
    )
    finished = await placement.supervisor.run(in_shell_of(suite, command))
    slot.wedged |= bool(finished.survivors)
    if not finished.survivors:
        if finished.stopped or not (finished.rc or finished.fatal_marker):
            return None
        if finished.error or finished.rc in _NOT_A_COMMAND:
            notify(f"The probe could not run, so it says nothing of card {slot.card.id}; see {log}")
            return None
    return f"the suite's probe {'hung' if finished.timed_out else 'failed'} on it; see {log}"
