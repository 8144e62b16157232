"""Interleaved timing and Markdown reports, for every benchmark.

A machine's speed drifts with its load and temperature, so contestants take short turns in rotating order,
and only figures from one call of `interleave` are compared.

    seconds = interleave({"ours": lambda: model.run(x), "peer": lambda: session.run(None, x)})
    row = {"ms": milliseconds(seconds["ours"]), "speed-up": ratio(seconds["peer"], seconds["ours"])}
    print(report([row], packages=["onnxruntime"]))
"""

import platform
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

Call = Callable[[], object]


def interleave(calls: Mapping[str, Call], rounds: int = 7, turn_seconds: float = 0.1) -> dict[str, float]:
    """The median seconds that each call takes, over `rounds` turns and after one more to warm up.

    A call must have finished its work when it returns: one that uses a GPU synchronises itself.
    """
    order = deque(calls)
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name in order:
            wait_until_idle()
            turns[name].append(_time_turn(calls[name], turn_seconds))
        order.rotate(-1)
    return {name: statistics.median(seconds[1:]) for name, seconds in turns.items()}


def _time_turn(call: Call, turn_seconds: float) -> float:
    """Repeat a call until its turn is over. The median hides the first, which wakes threads and caches."""
    samples: list[float] = []
    end = time.perf_counter() + turn_seconds
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median_low(samples)


def wait_until_idle(limit_seconds: float = 1.0) -> None:
    """Sleep until this process stops using the CPU: a runtime's threads spin for a while after its call."""
    nap = 0.01
    for _ in range(round(limit_seconds / nap)):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 10:
            return


def milliseconds(seconds: float) -> str:
    """At least three significant digits down to 10 µs, and never an exponent."""
    value = seconds * 1e3
    return f"{value:.{sum(value < bound for bound in (100, 10, 1, 0.1))}f}"


def ratio(theirs: float, ours: float) -> str:
    """Our speed-up, from two times: above 1 where we are faster."""
    return f"{theirs / ours:.2f}x"


def hardware(packages: Iterable[str] = ()) -> str:
    """One line that names the machine, and the versions of Python and of `packages`."""
    from dask.system import CPU_COUNT
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    vectors = [name for name in ("avx512f", "avx2", "neon") if features.get(name)]
    cpu = ", ".join([binding.get_host_cpu_name(), *vectors[:1]])
    software = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in packages)]
    return f"{CPU_COUNT} cores ({cpu}), {platform.system()} {platform.machine()}; {', '.join(software)}."


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Rows, each from heading to cell, as a Markdown table that is also aligned in a terminal."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([str(row.get(heading, "")) for heading in headings] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def report(rows: Sequence[Mapping[str, object]], packages: Iterable[str] = ()) -> str:
    """The table under its hardware line, ready to paste into the docs."""
    return f"{hardware(packages)}\n\n{table(rows)}"


def print_sections(
    parser: ArgumentParser, sections: Sequence[Callable[[Namespace], Any]], packages: Iterable[str]
) -> None:
    """Each section's docstring and the rows that it returns. `--only` chooses among them by name."""
    names = [section.__name__ for section in sections]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="default: all")
    options = parser.parse_args()
    print(hardware(packages))
    for section in sections:
        if section.__name__ in options.only:
            print(f"\n{section.__doc__}\n\n{table(section(options))}", flush=True)
