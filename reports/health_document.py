"""The `health` object of report.json, with cases and cards by name."""

from dataclasses import asdict
from typing import Any

from npuflow.records.record import Record
from npuflow.reports.explanation import Explanation, advice_text, bound_text
from npuflow.scheduling.analysis.graph_shape import Fan
from npuflow.scheduling.analysis.health import Use
from npuflow.scheduling.analysis.memory_use import MemoryUse
from npuflow.suites.case import STAGES


def health_document(record: Record, explanation: Explanation) -> dict[str, Any]:
    run, health, changes = explanation.run, explanation.health, explanation.changes
    start, ids, shape = record.start, run.workload.ids, health.shape

    def fan(widest: Fan) -> dict[str, Any]:
        return {"size": widest.size, "cases": run.names(widest.cases)}

    graph = asdict(shape) | {"fan_in": fan(shape.fan_in), "fan_out": fan(shape.fan_out)}
    return {
        "makespan_s": health.makespan_s,
        "setup_s": start.setup_s,
        "prepare_s": start.prepare_s,
        "total_s": explanation.total_s,
        "predicted_s": start.predicted_s,
        "lower_bound_s": health.bound.seconds,
        "bound": {
            "resource": health.bound.resource,
            "chain": run.names(health.bound.chain),
            "text": bound_text(explanation),
        },
        "cards": [_card(explanation, card) for card in range(len(run.cards))],
        "pools": {pool: _use(use) for pool, use in health.pools.items()},
        "critical_path": [
            {
                "case": ids[span.case],
                "cases": run.size(span.case),
                "stage": STAGES[span.stage],
                "start_s": span.start_s,
                "end_s": span.end_s,
                "waited_for": link.waited_for,
            }
            for link in health.critical_path
            for span in [run.timeline.spans[link.span]]
        ],
        "memory": _memory(record, explanation),
        "hungriest": [
            {"case": name, "device_memory_bytes": size}
            for name, size in explanation.device.hungriest
        ],
        "graph": graph if run.bundles is None else None,
        "advice": [
            {"change": item.change, "saves_s": item.saves_s, "text": advice_text(explanation, item)}
            for item in explanation.advice
        ],
        "spare_cards": explanation.spare_cards,
        "changes": changes._asdict()
        | {
            "slower": [slowdown._asdict() for slowdown in changes.slower],
            "drifts": [drift._asdict() for drift in changes.drifts],
        },
    }


def _use(use: Use) -> dict[str, Any]:
    names = ("width", "busy_s", "utilization", "useful_s", "lost_s")
    return {name: getattr(use, name) for name in names}


def _card(explanation: Explanation, card: int) -> dict[str, Any]:
    use, slots = explanation.health.cards[card], explanation.run.pools.slots
    name = explanation.run.cards[card]
    work = next((own for own in explanation.device.cards if own.card == name), None)
    return {
        "card": name,
        "held_s": work and work.held_s,
        "worked_s": work and work.worked_s,
        "peak_bytes": work and work.peak_bytes,
        "total_bytes": work and work.total_bytes,
        **_use(use),
        "idle_s": sum(use.idle_s.values()),
        "idle_by_cause_s": use.idle_s,
        "idle": [
            stretch._asdict() | {"slot": slot}
            for slot in range(slots)
            for stretch in explanation.health.idle[card * slots + slot]
        ],
    }


def _memory(record: Record, explanation: Explanation) -> dict[str, Any]:
    run, health = explanation.run, explanation.health
    capacity = record.start.host_memory_bytes

    def figures(use: MemoryUse) -> dict[str, Any]:
        largest = use.largest_case
        return {
            "peak_bytes": use.peak_bytes,
            "average_bytes": use.average_bytes,
            "peak_share": use.peak_bytes / capacity if capacity else None,
            "average_share": use.average_bytes / capacity if capacity else None,
            "largest_stage_bytes": use.largest_bytes,
            "largest_stage_case": None if largest is None else run.workload.ids[largest],
        }

    return {
        "capacity_bytes": capacity,
        "budget_bytes": run.pools.memory_bytes,
        **figures(health.total_memory),
        "pools": {pool: figures(use) for pool, use in health.memory.items()},
        "spills": [s._asdict() | {"case": run.workload.ids[s.case]} for s in run.timeline.spills],
    }
