"""Calls whose shapes are new, beside onnxruntime: decoding token by token, and texts of unseen lengths."""

import argparse
import statistics
import time
from collections.abc import Iterator, Mapping

import dataflow_rt as dfrt
from benchmarks import timing
from benchmarks.agreement import next_step
from benchmarks.cpu import TOLERANCE, relative_error
from benchmarks.feeds import Arrays
from benchmarks.models import MODELS
from benchmarks.peers import PEERS, Run
from dataflow_rt.options import usable_cores

Rows = list[dict[str, object]]

_PROMPT_TOKENS, _NEW_TOKENS = 16, 64


def decoding(options: argparse.Namespace) -> Rows:
    """Milliseconds for each of 64 greedy steps after a prompt. No shape comes twice."""
    return [{"model": "distilgpt2", "batch": batch, **_decode(batch, options.rounds)} for batch in (1, 4)]


def _decode(batch: int, rounds: int) -> dict[str, str]:
    prompt = MODELS["distilgpt2"].inputs(batch, _PROMPT_TOKENS, past=0)
    seconds: dict[str, list[float]] = {}
    last: dict[str, Arrays] = {}
    for name, run in _turns("distilgpt2", rounds):
        inputs, outputs = prompt, run(prompt)
        timing.wait_until_idle()
        start = time.perf_counter()
        for _ in range(_NEW_TOKENS):
            inputs = next_step(inputs, outputs, outputs["logits"][:, -1:].argmax(-1))
            outputs = run(inputs)
        seconds.setdefault(name, []).append((time.perf_counter() - start) / _NEW_TOKENS)
        last[name] = outputs
    _check(last)
    return _cells(seconds)


def lengths(options: argparse.Namespace) -> Rows:
    """Mean milliseconds for one text of each length from 10 to 41 tokens: at first, and when it is known."""
    texts = [MODELS["minilm"].inputs(1, length) for length in range(10, 42)]
    seconds: dict[str, dict[str, list[float]]] = {"first": {}, "second": {}}
    last: dict[str, Arrays] = {}
    for name, run in _turns("minilm", options.rounds):
        run(MODELS["minilm"].inputs(1, 9))
        for turns in seconds.values():
            timing.wait_until_idle()
            start = time.perf_counter()
            for text in texts:
                last[name] = run(text)
            turns.setdefault(name, []).append((time.perf_counter() - start) / len(texts))
    _check(last)
    return [{"model": "minilm", "call": call, **_cells(turns)} for call, turns in seconds.items()]


def _turns(model: str, rounds: int) -> Iterator[tuple[str, Run]]:
    """Each runtime in rotating order, once more than `rounds`. Ours is opened anew, and so knows no shape."""
    path = MODELS[model].path()
    (theirs,) = PEERS["onnxruntime"](path, {}, 1, usable_cores())
    for turn in range(1 + rounds):
        with dfrt.compile(path) as ours:
            runs: list[tuple[str, Run]] = [("ours", ours.run), ("onnxruntime", theirs)]
            yield from reversed(runs) if turn % 2 else runs


def _check(outputs: Mapping[str, Arrays]) -> None:
    if (error := relative_error(outputs["ours"], outputs["onnxruntime"])) > TOLERANCE:
        raise SystemExit(f"the last outputs differ from onnxruntime's by {error:.1e}")


def _cells(turns: Mapping[str, list[float]]) -> dict[str, str]:
    """The first turn only warms up."""
    seconds = {name: statistics.median(own[1:]) for name, own in turns.items()}
    cells = {name: timing.milliseconds(value) for name, value in seconds.items()}
    return cells | {"ratio": timing.ratio(seconds["onnxruntime"], seconds["ours"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each runtime; default: 5")
    timing.print_sections(parser, [decoding, lengths], ["dataflow-rt", "onnxruntime"])


if __name__ == "__main__":
    main()
