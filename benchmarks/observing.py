"""Runs a scenario in a new process, and reads its memory from outside wherever it pauses. Linux only.

A scenario is a generator function of a module that is cheap to import. It pauses at each `yield`.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
MIB = 1 << 20


@dataclass(frozen=True)
class Reading:
    """Sizes are in MiB, and `seconds` count from just before the process was started."""

    said: Any
    seconds: float
    peak: float
    resident: float
    anonymous: float
    descriptors: int
    threads: int
    maps: int


def observe(scenario: Callable[..., Iterator[Any]], *arguments: Any, cache: str = "") -> list[Reading]:
    module = Path(scenario.__code__.co_filename).stem
    command = [sys.executable, "-m", __name__, module, scenario.__name__, json.dumps(arguments, default=str)]
    environment = os.environ | ({"DATAFLOW_RT_CACHE": cache} if cache else {})
    readings = []
    start = time.perf_counter()
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=environment) as child:
        assert child.stdin and child.stdout
        for line in child.stdout:
            readings.append(_read(child.pid, json.loads(line), time.perf_counter() - start))
            print(file=child.stdin, flush=True)
    if child.returncode:
        sys.exit(f"{scenario.__name__}{arguments} failed")
    return readings


def forget_peak() -> None:
    """For a scenario: the next reading's peak counts from here."""
    Path("/proc/self/clear_refs").write_text("5")


def _read(pid: int, said: Any, seconds: float) -> Reading:
    process = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    peak, resident, anonymous = (int(status[key].split()[0]) / 1024 for key in ("VmHWM", "VmRSS", "RssAnon"))
    maps = len((process / "maps").read_text().splitlines())
    descriptors = len(os.listdir(process / "fd"))
    return Reading(said, seconds, peak, resident, anonymous, descriptors, int(status["Threads"]), maps)


if __name__ == "__main__":
    _, module_name, function_name, encoded = sys.argv
    for value in getattr(import_module(f"benchmarks.{module_name}"), function_name)(*json.loads(encoded)):
        print(json.dumps(value), flush=True)
        input()
