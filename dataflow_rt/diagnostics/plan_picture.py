"""Each buffer as a box: its lifetime across, and its place in the arena upwards."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from dataflow_rt.diagnostics import svg
from dataflow_rt.lowering.binding import Binding
from dataflow_rt.runtime.footprint import between_tasks
from dataflow_rt.scheduler.lifetimes import Lifetime, live_bytes
from dataflow_rt.scheduler.planners import place
from dataflow_rt.sizes import format_size

_WIDTH, _HEIGHT = 960, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 88, 940, 64, 364
_SCRATCH, _BETWEEN = "scratch", "between tasks"


class _Box(NamedTuple):
    name: str
    kind: str
    lifetime: Lifetime
    offset: int


def draw_plan(binding: Binding, title: str) -> str:
    """Tasks stand side by side. Values between them are in no arena, and are drawn above it."""
    boxes = list(_boxes(binding))
    steps = max(sum(len(task.plan.steps) for task in binding.tasks), 1)
    live = live_bytes([Lifetime(0, steps - 1, 0), *(box.lifetime for box in boxes)])
    peak = max((box.offset + box.lifetime.nbytes for box in boxes), default=0)
    across, up = (_RIGHT - _LEFT) / steps, (_BOTTOM - _TOP) / max(peak, 1)
    colours = _colours(boxes)
    unshared = sum(box.lifetime.nbytes for box in boxes)
    facts = (
        f"{len(boxes)} buffers, {format_size(unshared)} in all, fit in {format_size(peak)}. "
        f"The most that is live at one step is {format_size(max(live))}."
    )
    elements = [svg.text(_LEFT, 26, title, 16, font_weight="bold"), svg.text(_LEFT, 46, facts, 13)]
    elements += _axes(steps, peak, across, up)
    for name, kind, (first, last, nbytes), offset in boxes:
        elements.append(
            svg.element(
                "rect",
                tooltip=f"{name} ({kind}): {format_size(nbytes)} at {offset:,}, steps {first} to {last}",
                x=_LEFT + first * across,
                y=_BOTTOM - (offset + nbytes) * up,
                width=(last + 1 - first) * across,
                height=max(nbytes * up, 0.5),
                fill=colours.get(kind, svg.GREY),
                stroke="white",
                stroke_width=min(1.0, across / 4, nbytes * up / 4),
            )
        )
    stairs = "".join(f"V{_BOTTOM - nbytes * up:.1f}h{across:.3f}" for nbytes in live)
    elements.append(svg.element("path", d=f"M{_LEFT} {_BOTTOM}{stairs}", fill="none", stroke=svg.INK))
    if any(box.kind not in colours for box in boxes):
        colours["other"] = svg.GREY
    return svg.document(_WIDTH, _HEIGHT, [*elements, *_legend(colours)])


def _boxes(binding: Binding) -> Iterator[_Box]:
    starts = [0, *accumulate(len(task.plan.steps) for task in binding.tasks)]
    for task, start in zip(binding.tasks, starts, strict=False):
        for buffer, offset in task.plan.offsets.items():
            first, last, nbytes = task.plan.lifetimes[buffer]
            step = task.plan.steps[first]
            is_scratch = buffer.name.endswith("(extra)") or all(x.buffer is not buffer for x in step.outputs)
            kind = _SCRATCH if is_scratch else step.operator
            yield _Box(buffer.name, kind, Lifetime(start + first, start + last, nbytes), offset)
    floor = max(task.plan.arena_bytes for task in binding.tasks)
    between = [
        Lifetime(starts[first + 1] - 1, max(starts[last + 1], starts[first + 1]) - 1, nbytes)
        for first, last, nbytes in between_tasks(binding)
    ]
    for lifetime, offset in zip(between, place(between).offsets, strict=True):
        yield _Box("a task's output", _BETWEEN, lifetime, floor + offset)


def _colours(boxes: list[_Box]) -> dict[str, str]:
    """For the operators whose outputs cover the most."""
    areas: Counter[str] = Counter()
    for box in boxes:
        areas[box.kind] += box.lifetime.nbytes * (box.lifetime.last + 1 - box.lifetime.first)
    return {kind: colour for (kind, _), colour in zip(areas.most_common(), svg.COLOURS[:5], strict=False)}


def _axes(steps: int, peak: int, across: float, up: float) -> Iterator[str]:
    for offset in range(0, peak + 1, 1 << max(peak.bit_length() - 3, 0)):
        y = _BOTTOM - offset * up
        yield svg.element("path", d=f"M{_LEFT - 4} {y:.1f}H{_RIGHT}", stroke="#e4e7eb")
        yield svg.text(_LEFT - 8, y + 4, format_size(offset).replace(".0", ""), 11, "end", fill=svg.FAINT)
    magnitude = 10 ** max(math.floor(math.log10(steps)) - 1, 0)
    spacing = next(factor * magnitude for factor in (1, 2, 5, 10) if steps <= 12 * factor * magnitude)
    for step in range(0, steps, spacing):
        yield svg.text(_LEFT + (step + 0.5) * across, _BOTTOM + 16, str(step), 11, "middle", fill=svg.FAINT)
    yield svg.text((_LEFT + _RIGHT) / 2, _BOTTOM + 34, "step", 12, "middle", fill=svg.FAINT)
    yield svg.text(-(_TOP + _BOTTOM) / 2, 16, "offset", 12, "middle", fill=svg.FAINT, transform="rotate(-90)")


def _legend(colours: dict[str, str]) -> Iterator[str]:
    x, y = float(_LEFT), _HEIGHT - 16
    yield svg.element("path", d=f"M{x} {y - 4}h16", stroke=svg.INK)
    yield svg.text(x + 22, y, "live bytes")
    x += 100
    for kind, colour in colours.items():
        yield svg.element("rect", x=x, y=y - 10, width=12, height=12, fill=colour)
        yield svg.text(x + 18, y, kind)
        x += 36 + len(kind) * 12 * svg.LETTER_WIDTH
