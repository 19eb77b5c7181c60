"""How long a card waits for its Prefect limit. The event loop's clock is set by hand."""

import asyncio
import socket
from functools import partial
from types import SimpleNamespace

from npuflow.processes.channel import Channel
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.flow.messages import LimitAnswer, Signal


def starts(cards, answers):
    """The second at which each card may run, and the notices. `answers` are by their second."""
    started, notices, clock = {}, [], SimpleNamespace(now_s=0)

    def start(slot):
        started[slot] = clock.now_s

    async def main(runner, flow):
        asyncio.get_running_loop().time = lambda: clock.now_s
        link = FlowLink(runner)
        flow.send(Signal.READY)
        await link.attach(stop=None, notify=notices.append)
        for slot in range(cards):
            card, lock = SimpleNamespace(key=f"host-{slot}"), SimpleNamespace(note="")
            link.acquire(slot, card, 1, lock, partial(start, slot))
        for clock.now_s in range(30):
            if clock.now_s in answers:
                slot, state = answers[clock.now_s]
                flow.send(LimitAnswer(slot, 1, state, "lease", f"limit-{slot}"))
            for _ in range(3):
                await asyncio.sleep(0)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(main(Channel(ours.fileno()), Channel(theirs.fileno())))
    return started, notices


def test_a_slow_server_that_answers_for_one_card_after_another_is_waited_for():
    answers = {4: (0, "held"), 8: (1, "held"), 12: (2, "held")}
    assert starts(3, answers) == ({0: 4, 1: 8, 2: 12}, [])


def test_an_answer_that_one_limit_is_full_shows_that_the_server_is_there_for_all():
    answers = {4: (0, "full"), 8: (1, "held"), 12: (0, "held")}
    full = "Waiting for the Prefect limit limit-0, which is full."
    assert starts(2, answers) == ({1: 8, 0: 12}, [full])


def test_cards_go_on_five_seconds_after_the_last_answer():
    started, (notice,) = starts(3, {4: (0, "held")})
    assert started == {0: 4, 1: 9, 2: 9} and "does not answer" in notice


def test_a_failed_request_does_not_make_the_other_cards_wait_longer():
    started, (notice,) = starts(2, {4: (0, "unreachable")})
    assert started == {0: 4, 1: 5} and "does not answer" in notice
