"""The CUDA backend beside PyTorch's best mode: time, error, device memory, and the time to a first result.

    python -m benchmarks.gpu [SUITE...]

Contestants get ready side by side, and are then timed one at a time, in rotating order. Weights are
random, and the same for all. It needs the `cuda` and `bench-all` extras, nvidia-ml-py, and PyTorch for CUDA.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from benchmarks.gpu_contestants import OURS, REFERENCE, TORCH_MODES, Case
from benchmarks.models import MODELS
from benchmarks.timing import milliseconds, ratio, report, table

_TUNED_ON = ("resnet50", "minilm", "bert")
SUITES = {
    "headline": [Case(model, batch) for model in _TUNED_ON for batch in (1, 64)],
    "precisions": [
        *(Case(model, 64, precision) for model in _TUNED_ON for precision in ("tf32", "float32")),
        Case("bert", 64, "bfloat16"),
    ],
    "others": [
        Case("vit", 1),
        Case("vit", 64),
        Case("minilm", 64, size=32),
        Case("bert", 16, size=512),
        Case("minilm", 64, varied_masks=True),
        Case("bert", 64, varied_masks=True),
    ],
}
_FIRST_RESULT = """
import sys
import dataflow_rt as dfrt
from benchmarks.models import MODELS
model = MODELS[sys.argv[1]]
dfrt.compile(model.path(random_weights=True), "cuda", precision="float16").run(model.inputs(int(sys.argv[2])))
"""


class Contestant:
    def __init__(self, name: str, case: Case, folder: Path) -> None:
        self.name, self.case = name, case
        self.output = folder / f"{id(self)}.npy"
        self.seconds: dict[str, list[float]] = {"on_device": [], "host_to_host": []}
        command = [
            sys.executable,
            "-m",
            "benchmarks.gpu_contestants",
            name,
            json.dumps(asdict(case)),
            self.output,
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )

    def wait_until_ready(self) -> bool:
        assert self._process.stdout
        self.report = json.loads(self._process.stdout.readline() or "{}")
        if not self.report:
            print(f"{self.name} failed on {self.case}", file=sys.stderr)
        return bool(self.report)

    def take_turn(self) -> None:
        assert self._process.stdout
        for kind, samples in self.seconds.items():
            print(kind, file=self._process.stdin, flush=True)
            samples.append(float(self._process.stdout.readline()))

    def median(self, kind: str = "on_device") -> float:
        return statistics.median(self.seconds[kind])

    def error(self, expected: np.ndarray) -> str:
        return f"{np.linalg.norm(np.load(self.output) - expected) / np.linalg.norm(expected):.2e}"

    def close(self) -> None:
        self._process.communicate()


def compare(cases: Sequence[Case], modes: Sequence[str], rounds: int) -> list[dict[str, str]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        problems = dict.fromkeys(replace(case, precision="float32") for case in cases)
        references = {case: Contestant(REFERENCE, case, folder) for case in problems}
        started = [Contestant(name, case, folder) for case in cases for name in (OURS, *modes)]
        for reference in references.values():
            reference.wait_until_ready()
            reference.close()
        ready = [contestant for contestant in started if contestant.wait_until_ready()]
        rows = []
        for case in cases:
            order = deque(own := [contestant for contestant in ready if contestant.case == case])
            for _ in range(rounds):
                for contestant in order:
                    contestant.take_turn()
                order.rotate(-1)
            if len(own) > 1 and own[0].name == OURS:
                rows.append(
                    _row(own[0], own[1:], np.load(references[replace(case, precision="float32")].output))
                )
        with ThreadPoolExecutor(len(started)) as pool:
            list(pool.map(Contestant.close, started))
    return rows


def _row(ours: Contestant, peers: Sequence[Contestant], expected: np.ndarray) -> dict[str, str]:
    case, best = ours.case, min(peers, key=Contestant.median)
    from_host = min(peer.median("host_to_host") for peer in peers)
    return {
        "model": case.model + f", {case.size} tokens" * bool(case.size) + ", padded" * case.varied_masks,
        "batch": str(case.batch),
        "precision": case.precision,
        "ms": milliseconds(ours.median()),
        **{f"{peer.name} ms": milliseconds(peer.median()) for peer in peers},
        "speed-up": ratio(best.median(), ours.median()),
        "host to host, ms": f"{milliseconds(ours.median('host_to_host'))} / {milliseconds(from_host)}",
        "error": f"{ours.error(expected)} / {best.error(expected)}",
        "MiB": f"{ours.report['bytes'] >> 20} / {best.report['bytes'] >> 20}",
    }


def first_result(case: Case) -> dict[str, str]:
    """From starting Python to its exit, with every cache of compiled code and models empty."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            name: f"{folder}/{name}" for name in ("DATAFLOW_RT_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
        }
        start = time.perf_counter()
        command = [sys.executable, "-c", _FIRST_RESULT, case.model, str(case.batch)]
        subprocess.run(command, env=os.environ | caches, check=True)
        seconds = time.perf_counter() - start
    return {"model": case.model, "batch": str(case.batch), "first result, s": f"{seconds:.1f}"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: headline"
    )
    parser.add_argument("--modes", nargs="+", choices=TORCH_MODES, default=TORCH_MODES[1:2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="also time each case's first result")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    cases = [case for suite in options.suites or ["headline"] for case in SUITES[suite]]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: MODELS[name].path(random_weights=True), {case.model for case in cases}))
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    print("Pairs are ours / PyTorch's. Errors are relative, in norm, to PyTorch in float64.")
    print(report(compare(cases, options.modes, options.rounds), ["torch", "cupy-cuda13x"]), flush=True)
    if options.cold:
        print(f"\n{table([first_result(case) for case in cases])}")


if __name__ == "__main__":
    main()
