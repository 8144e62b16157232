"""The options of `compile`, checked once, and the choices that `--help` lists without importing NumPy."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass

from dataflow_rt.errors import Error

EXECUTOR_NAMES = ("linear", "dataflow", "parallel")
GRANULARITIES = ("auto", "op")
PLANNER_NAMES = ("auto", "bump", "first-fit", "largest-first")
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
LOSS_NAMES = ("cross_entropy", "mse")
OPTIMIZER_NAMES = ("sgd", "adam")


@dataclass(frozen=True)
class Options:
    backends: tuple[str, ...] = ("cpu",)
    executor: str = "parallel"
    granularity: str = "auto"
    threads: int | None = None
    precision: str = "float32"
    memory_limit: int | None = None
    poison: bool = False
    planner: str = "auto"

    def __post_init__(self) -> None:
        check_choice("executor", self.executor, EXECUTOR_NAMES)
        check_choice("granularity", self.granularity, GRANULARITIES)
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("planner", self.planner, PLANNER_NAMES)
        if not self.backends:
            raise Error("backend must name at least one backend")
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise Error(f"threads must be a positive integer or None, not {self.threads!r}")

    @property
    def thread_count(self) -> int:
        """Decided where the model runs, which may not be where it was compiled."""
        return self.threads or usable_cores()


def usable_cores() -> int:
    """The cores that this process may use now: its affinity, within any container's quota."""
    from dask.system import cpu_count

    return min(cpu_count(), os.cpu_count() or 1)


def check_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise Error(f"{option} must be one of {', '.join(choices)}, not {value!r}")
