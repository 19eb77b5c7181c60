"""Ask whether a card works: the vendor's health query, then the suite's known-good command."""

from npuflow.processes.commands import Command
from npuflow.records.layout import LOGS, file_name
from npuflow.runner.cards.slots import Slot, placement_on
from npuflow.runner.cards.survey import CardSurvey
from npuflow.runner.execution.stage import RunContext
from npuflow.sources.shell import in_shell_of
from npuflow.suites.messages import Notify

PROBE_TIMEOUT_S = 60.0

_NOT_A_COMMAND = (126, 127)  # the shell's codes


async def probe(slot: Slot, context: RunContext, survey: CardSurvey, notify: Notify) -> str | None:
    """What is wrong with the slot's card, if anything."""
    suite = context.suite
    if (fault := await survey.fault_now(slot.card_number)) or not suite.probe:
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
