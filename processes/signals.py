"""The signals that ask one of our commands to stop."""

import signal
from typing import Any, NoReturn


class Stopped(BaseException):
    """A signal came while no run was there to take it."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


def raise_stopped(number: int, _frame: object) -> NoReturn:
    raise Stopped(number)


def on_stop_signals(handler: Any) -> dict[int, Any]:
    """Return the handlers that it replaced. Under nohup, HUP is ignored and must stay so."""
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return {number: signal.signal(number, handler) for number in numbers}
