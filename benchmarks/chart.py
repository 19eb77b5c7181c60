"""Draw the race: for each workload, npuflow's wall time over that of its fastest peer."""

import statistics
from collections.abc import Iterator, Mapping
from html import escape

from runners import NO_PREFECT, WITH_SERVER

Laps = Mapping[str, list[dict[str, float]]]

_COLOURS = {NO_PREFECT: "#0072b2", WITH_SERVER: "#e69f00"}
_WIDTH, _TOP, _ROW, _BAR = 820, 78, 40, 14
_LABELS, _PLOT = 270, 480
_MOST = 2.0  # a longer bar is cut off here, and its number says the rest


def over_best_peer(laps: Laps) -> dict[str, float]:
    walls_s = _walls_s(laps)
    return {runner: wall_s / walls_s[_best_peer(laps)] for runner, wall_s in walls_s.items()}


def draw(results: Mapping[str, Laps]) -> str:
    bottom, even = _TOP + _ROW * len(results), _x(1.0)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 10}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-weight="bold">Wall time over that of the fastest peer</text>',
        f'<text x="{_WIDTH - 12}" y="44" text-anchor="end">Bars are cut off at {_MOST:g}.</text>',
        f'<path d="M{even} {_TOP - 20}V{bottom}" stroke="#222"/>',
        f'<text x="{even - 8}" y="{_TOP - 10}" text-anchor="end">npuflow ends sooner</text>',
        f'<text x="{even + 8}" y="{_TOP - 10}">the peer ends sooner</text>',
    ]
    for number, (runner, colour) in enumerate(_COLOURS.items()):
        x = 12 + 190 * number
        parts.append(f'<rect x="{x}" y="33" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 18}" y="44">{runner}</text>')
    for number, (workload, laps) in enumerate(sorted(results.items())):
        parts += _row(workload, laps, _TOP + _ROW * number)
    return "\n".join([*parts, "</svg>\n"])


def _row(workload: str, laps: Laps, y: int) -> Iterator[str]:
    peer, ratios = _best_peer(laps), over_best_peer(laps)
    against = f"{peer}: {_walls_s(laps)[peer]:.1f} s"
    yield f'<text x="12" y="{y + 13}">{escape(workload)}</text>'
    yield f'<text x="12" y="{y + 28}" fill="#666" font-size="11">{escape(against)}</text>'
    for number, (runner, colour) in enumerate(_COLOURS.items()):
        top, end = y + (_BAR + 1) * number, _x(ratios[runner])
        left, width = min(end, _x(1.0)), abs(end - _x(1.0))
        yield f'<rect x="{left}" y="{top}" width="{width}" height="{_BAR}" fill="{colour}"/>'
        x, anchor = (end + 4, "start") if ratios[runner] >= 1 else (end - 4, "end")
        yield f'<text x="{x}" y="{top + 12}" text-anchor="{anchor}">{ratios[runner]:.2f}</text>'


def _x(ratio: float) -> int:
    return round(_LABELS + _PLOT * (min(ratio, _MOST) - 0.5) / (_MOST - 0.5))


def _walls_s(laps: Laps) -> dict[str, float]:
    return {runner: statistics.median(lap["wall_s"] for lap in own) for runner, own in laps.items()}


def _best_peer(laps: Laps) -> str:
    walls_s = _walls_s(laps)
    return min(
        (name for name in walls_s if not name.startswith("npuflow")), key=walls_s.__getitem__
    )
