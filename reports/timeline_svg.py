"""timeline.svg: one picture of a run, for pages that run no script."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from itertools import groupby
from operator import attrgetter

from npuflow.records.events import CardUsed
from npuflow.records.record import Record
from npuflow.reports.explanation import CAUSE_WORDS, Explanation
from npuflow.reports.lanes import Bar, Lane, Look
from npuflow.reports.text import clock, size, ticks
from npuflow.scheduling.analysis.run_conditions import Cause
from npuflow.scheduling.analysis.timeline_index import PoolKind
from npuflow.suites.text import one_line

# Middle tones on no background, since the picture cannot know whether its page is light or dark.
COLOURS = {
    Look.BUILD: "#4c8bdc",
    Look.RUN: "#1f9e7a",
    Look.VERIFY: "#9678dd",
    Look.REPEATED: "#d9912b",
    Look.INTERRUPTED: "#7a838f",
    Look.FAILED: "#e5484d",
}
IDLE_COLOURS = {
    Cause.BUILD: "#4c8bdc",
    Cause.PREREQUISITE: "#d964b0",
    Cause.OTHER_FLOW: "#c2a512",
    Cause.STARTING: "#4fb3bf",
    Cause.GATHERING: "#8fae3c",
    Cause.LOCK: "#9678dd",
    Cause.SEQUENCE: "#a58d6a",
    Cause.UNUSED_SHARE: "#1f9e7a",
    Cause.WORKER_START: "#6f7fe0",
    Cause.CHECKING: "#c9548a",
    Cause.HAND_OFF: "#ee7f42",
    Cause.SUSPENDED: "#b0705a",
    Cause.QUARANTINED: "#e5484d",
    Cause.NOTHING_LEFT: "#8b949e",
}
MEMORY_COLOUR = "#b79be8"
_INK = "#7a838f"

_WIDTH, _PLOT_RIGHT, _TOP = 1000, 950, 26
_CHAR_PX = 5.8
_WORKERS, _SLOTS = 64, 256
"""The most lanes of one pool."""
_THIN_FROM = 4
"""So many slots of a card are drawn as one block."""
_MEMORY_PX = 22
_COLUMNS = 7000
"""For all tracks together. A run with too many bars to name is drawn as columns of shades."""

_Mark = tuple[float, float, str, str]  # start, end, colour, name
_Names = Callable[[int], str]


def timeline_svg(record: Record, explanation: Explanation) -> str:
    run, health = explanation.run, explanation.health
    title = f"Timeline of {one_line(record.start.suite, 100)}"
    if not health.makespan_s:
        return _document(title, 40, [_text(8, 24, "No stage ran.")])
    plot = _Plot(explanation.lanes, health.makespan_s, run.label)
    samples = {card.card: card.samples for card in explanation.device.cards}
    parts: list[str] = []
    y = float(_TOP)
    for pool, group in groupby(explanation.lanes, attrgetter("pool")):
        lanes = list(group)
        on_cards = pool is PoolKind.CARDS
        most = _SLOTS if on_cards else _WORKERS
        for card, own in groupby(lanes[:most], attrgetter("card")):
            block = list(own)
            if on_cards and len(block) >= _THIN_FROM:
                height = max(4, min(11, 480 // len(lanes)))
                parts += plot.block(block, y, height)
                y += height * len(block) + 2
            else:
                height = 11 if len(lanes) > 8 else 24 if on_cards else 18
                for lane in block:
                    grown = max(height, min(3 * height, 6 * len(lane.tracks)))
                    parts += plot.labels(lane.label, [lane], y + grown / 2)
                    parts += plot.lane(lane, y, grown - 2)
                    y += grown
            if card in samples:
                parts += plot.memory(samples[card], y)
                y += _MEMORY_PX + 6
        if hidden := lanes[most:]:
            parts.append(_text(plot.left, y + 10, f"{len(hidden)} more lanes are in report.html"))
            y += 14
        y += 10
    legend, bottom = _legend(explanation.lanes, plot.left, y + 8)
    return _document(title, bottom, [*plot.axis(y - 8), *parts, *legend])


class _Plot:
    def __init__(self, lanes: Sequence[Lane], makespan_s: float, name_of: _Names) -> None:
        longest = max((len(one_line(lane.label, 28)) for lane in lanes), default=0)
        self.left = round(28 + 1.1 * _CHAR_PX * longest)
        self._makespan_s = makespan_s
        self._name_of = name_of
        tracks = sum(len(lane.tracks) for lane in lanes)
        self._share = min(_PLOT_RIGHT, 1 + _COLUMNS // max(1, tracks))
        self._named = sum(len(lane.bars) for lane in lanes) <= 300

    def x(self, at_s: float) -> float:
        return self.left + (_PLOT_RIGHT - self.left) * at_s / self._makespan_s

    def axis(self, bottom: float) -> Iterator[str]:
        for at_s in ticks(self._makespan_s):
            line = f"M{self.x(at_s):.1f} {_TOP - 6}V{bottom:.0f}"
            yield f'<path d="{line}" stroke="{_INK}" stroke-opacity=".22"/>'
            yield _text(self.x(at_s), _TOP - 11, clock(at_s), 'text-anchor="middle"')

    def labels(self, name: str, lanes: Sequence[Lane], middle: float) -> Iterator[str]:
        busy = sum(lane.busy_s for lane in lanes) / len(lanes) / self._makespan_s
        yield _text(self.left - 8, middle + 2.5, one_line(name, 28), 'text-anchor="end"')
        yield _text(_WIDTH - 10, middle + 2.5, f"{busy:.0%}", 'text-anchor="end"')

    def block(self, slots: Sequence[Lane], y: float, height: float) -> Iterator[str]:
        name = f"card {slots[0].card}, {len(slots)} slots"
        yield from self.labels(name, slots, y + height * len(slots) / 2)
        for number, lane in enumerate(slots):
            yield from self.lane(lane, y + number * height, height - 1)

    def memory(self, samples: Sequence[CardUsed], y: float) -> Iterator[str]:
        """The whole height is the card's size."""
        yield _text(self.left - 8, y + 15, "memory", 'text-anchor="end"')
        yield _text(_WIDTH - 2, y + 15, size(samples[-1].total_bytes), 'text-anchor="end"')
        box = f'x="{self.left}" y="{y:g}" width="{_PLOT_RIGHT - self.left}" height="{_MEMORY_PX}"'
        yield f'<rect {box} fill="{_INK}" opacity=".12"/>'
        heights = [0] * _PLOT_RIGHT
        for sample in samples:
            px = round(_MEMORY_PX * min(1, sample.used_bytes / (sample.total_bytes or 1)))
            for x in range(
                int(self.x(sample.start_s)), min(int(self.x(sample.at_s)) + 1, _PLOT_RIGHT)
            ):
                heights[x] = max(heights[x], px)
        steps = (f"V{y + _MEMORY_PX - px:g}h{len(list(own))}" for px, own in groupby(heights))
        path = f"M0 {y + _MEMORY_PX:g}{''.join(steps)}V{y + _MEMORY_PX:g}"
        yield f'<path d="{path}" fill="{MEMORY_COLOUR}"><title>memory in use</title></path>'

    def lane(self, lane: Lane, y: float, height: float) -> Iterator[str]:
        idle = [(start, end, IDLE_COLOURS[cause], "") for _, cause, start, end in lane.idle]
        thickness = 3 if height > 10 else 1
        yield from self._marks(idle, y + (height - thickness) / 2, thickness)
        for top, share, bars in lane.strips():
            marks = [(bar.start_s, bar.end_s, COLOURS[bar.look], self._name(bar)) for bar in bars]
            own = height if share == 1 else 0.85 * share * height
            yield from self._marks(marks, round(y + top * height, 1), round(own, 1))

    def _name(self, bar: Bar) -> str:
        return self._name_of(bar.case) + (f" ({bar.cards:g} cards)" if bar.cards > 1 else "")

    def _marks(self, marks: Sequence[_Mark], y: float, height: float) -> Iterator[str]:
        if self._named and height > 3:
            yield from (self._named_bar(mark, y, height) for mark in marks)
            return
        strokes: dict[tuple[str, float], str] = defaultdict(str)
        for start_s, end_s, colour, opacity in self._shaded(marks):
            strokes[colour, opacity] += f"M{self.x(start_s):.1f} {y + height / 2:g}"
            strokes[colour, opacity] += f"H{self.x(end_s):.1f}"
        for (colour, opacity), path in strokes.items():
            paint = f'stroke="{colour}" stroke-width="{height:g}" opacity="{opacity:g}"'
            yield f'<path d="{path}" {paint}/>'

    def _named_bar(self, mark: _Mark, y: float, height: float) -> str:
        """An inner picture cuts the name off at the end of its bar."""
        start_s, end_s, colour, name = mark
        x, width = self.x(start_s), max(0.8, self.x(end_s) - self.x(start_s) - 1)
        title = f"<title>{escape(one_line(name, 100))}</title>"
        bar = f'<rect width="100%" height="100%" rx="2" fill="{colour}">{title}</rect>'
        if width >= 38 and height >= 14:
            label = one_line(re.sub(r"^[^[]*(/|::)(?=.)", "", name), 60)
            bar += _text(4, height / 2 + 3.5, label, 'fill="#fff" font-size="10"')
        return f'<svg x="{x:.1f}" y="{y:g}" width="{width:.1f}" height="{height:g}">{bar}</svg>'

    def _shaded(self, marks: Sequence[_Mark]) -> Iterator[tuple[float, float, str, float]]:
        """Columns in their commonest colour, or that of a failure, as strong as they are full."""
        column_s = self._makespan_s / self._share
        columns: list[dict[str, float]] = [defaultdict(float) for _ in range(self._share)]
        for start_s, end_s, colour, _ in marks:
            last = min(int(end_s / column_s), self._share - 1)
            for at in range(min(int(start_s / column_s), last), last + 1):
                columns[at][colour] += min(end_s, (at + 1) * column_s) - max(start_s, at * column_s)

        def shade(column: dict[str, float]) -> tuple[str, float]:
            if COLOURS[Look.FAILED] in column:
                return COLOURS[Look.FAILED], 1.0
            full = round(5 * sum(column.values()) / column_s) / 5
            return max(column, key=column.__getitem__, default=""), full

        for (colour, opacity), group in groupby(range(self._share), lambda at: shade(columns[at])):
            if opacity:
                alike = list(group)
                yield alike[0] * column_s, (alike[-1] + 1) * column_s, colour, opacity


def _legend(lanes: Sequence[Lane], left: float, y: float) -> tuple[list[str], float]:
    looks = {bar.look for lane in lanes for bar in lane.bars}
    causes = {stretch.cause for lane in lanes for stretch in lane.idle}
    entries = [(str(look), colour, 10) for look, colour in COLOURS.items() if look in looks]
    entries += [(f"idle: {CAUSE_WORDS[c]}", IDLE_COLOURS[c], 3) for c in CAUSE_WORDS if c in causes]
    parts, x = [], left
    for words, colour, height in entries:
        width = 32 + _CHAR_PX * 0.95 * len(words)
        if x + width > _WIDTH:
            x, y = left, y + 18
        parts.append(f'<path d="M{x:.0f} {y:.0f}h12" stroke="{colour}" stroke-width="{height}"/>')
        parts.append(_text(x + 17, y + 3.5, words))
        x += width
    return parts, y + 14


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes and " "}{attributes}>{escape(words)}</text>'


def _document(title: str, height: float, parts: Iterable[str]) -> str:
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height:.0f}" '
        f'width="{_WIDTH}" height="{height:.0f}" role="img" fill="{_INK}" font-size="11" '
        'font-family="system-ui, -apple-system, Segoe UI, Helvetica, Arial, sans-serif">'
    )
    return "\n".join([head, f"<title>{escape(title)}</title>", *parts, "</svg>\n"])
