"""A recording as tables, and as a trace in the JSON format that Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dataflow_rt.diagnostics.recording import IN_ARENAS, OUTSIDE_ARENAS, Recording, Span
from dataflow_rt.diagnostics.text import milliseconds, printable, table

_LONGEST_NAME = 60


def operator_table(recording: Recording, flops: Mapping[str, int]) -> str:
    """For one call. Times are summed over the threads that ran tasks, and rates are for one task."""
    rows = []
    for (operator,), count, seconds, share in _totals(recording, lambda span: (span.name,)):
        rate = f"{flops[operator] / seconds / 1e9:,.1f}" if flops.get(operator) else "-"
        rows.append((operator, f"{count:g}", milliseconds(seconds), f"{share:.1%}", rate))
    return table(rows, ("operator", "count", "ms", "share", "GFLOP/s"))


def node_table(recording: Recording, most: int) -> str:
    totals = _totals(recording, lambda span: (span.details["node"], span.name))
    rows = [
        (printable(node, _LONGEST_NAME), operator, milliseconds(seconds), f"{share:.1%}")
        for (node, operator), _, seconds, share in totals
    ]
    return table(rows[:most], ("node", "operator", "ms", "share"))


def most_live_bytes(recording: Recording) -> int:
    return max((levels[IN_ARENAS] for _, levels in _levels(recording)), default=0)


def trace(recording: Recording, title: str) -> str:
    origin = min(span.start for span in recording.spans)

    def at(time: float) -> float:
        return round((time - origin) * 1e6, 3)

    spans = sorted(recording.spans, key=lambda span: span.start)
    threads = {name: index for index, name in enumerate(dict.fromkeys(span.thread for span in spans), 1)}
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": title}}]
    events += [
        {"ph": "M", "name": "thread_name", "tid": index, "args": {"name": name}}
        for name, index in threads.items()
    ]
    for span in spans:
        timing = {"ts": at(span.start), "dur": round(span.seconds * 1e6, 3), "tid": threads[span.thread]}
        events.append({"ph": "X", "cat": span.kind, "name": span.name, "args": span.details, **timing})
    events += [
        {"ph": "C", "name": "live bytes", "ts": at(time), "args": levels}
        for time, levels in _levels(recording)
    ]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": [{"pid": 1, **event} for event in events]})


def _totals(
    recording: Recording, key: Callable[[Span], tuple[str, ...]]
) -> list[tuple[tuple[str, ...], float, float, float]]:
    """Each key's count and seconds for one call, and its share of the time. The slowest come first."""
    calls = sum(span.kind == "call" for span in recording.spans)
    counts: Counter[tuple[str, ...]] = Counter()
    seconds: dict[tuple[str, ...], float] = defaultdict(float)
    for span in recording.spans:
        if span.kind == "function":
            counts[key(span)] += 1
            seconds[key(span)] += span.own_seconds
    total = sum(seconds.values())
    slowest = sorted(seconds, key=lambda name: -seconds[name])
    return [(name, counts[name] / calls, seconds[name] / calls, seconds[name] / total) for name in slowest]


def _levels(recording: Recording) -> Iterator[tuple[float, dict[str, int]]]:
    levels = {IN_ARENAS: 0, OUTSIDE_ARENAS: 0}
    for time, series, nbytes in sorted(recording.changes):
        levels[series] += nbytes
        yield time, dict(levels)
