"""Check models against onnxruntime on every executor, at batches and sizes other than the traced ones."""

import argparse
import sys
from collections.abc import Iterator

import numpy as np

import dataflow_rt as dfrt
from benchmarks import feeds, peers
from benchmarks.cpu import QUANTISED_TOLERANCE, TOLERANCE, relative_error
from benchmarks.feeds import Arrays
from benchmarks.models import MODELS, Model, model_named
from dataflow_rt.options import EXECUTOR_NAMES

DECODING_STEPS = 20


def _cases(model: Model) -> list[Arrays]:
    """One row at the model's own size, then batches at odd sizes, which leave a tail in every kernel."""
    sizes = {1: model.size, 2: model.size * 3 // 4 + 1, 5: model.size // 3 + 3}
    return [model.inputs(batch, size, varied_masks=True, seed=batch) for batch, size in sizes.items()]


def next_step(inputs: Arrays, outputs: Arrays, tokens: np.ndarray) -> Arrays:
    return {
        "input_ids": tokens,
        "attention_mask": np.pad(inputs["attention_mask"], [(0, 0), (0, 1)], constant_values=1),
        "position_ids": inputs["position_ids"][:, -1:] + 1,
        **{f"past_key_values.{name}": outputs[f"present.{name}"] for name in feeds.GPT2_CACHE},
    }


def _decoding_errors(model: Model, ours: peers.Run, theirs: peers.Run) -> Iterator[float]:
    """From a prompt and an empty cache. Each runtime keeps its own cache, so errors may build up."""
    our_inputs = their_inputs = model.inputs(batch=2, size=7, past=0)
    for _ in range(DECODING_STEPS):
        actual, expected = ours(our_inputs), theirs(their_inputs)
        yield relative_error(actual, expected)
        tokens = expected["logits"][:, -1:].argmax(-1)
        our_inputs = next_step(our_inputs, actual, tokens)
        their_inputs = next_step(their_inputs, expected, tokens)


def worst_errors(model: Model, backend: str, random_weights: bool) -> dict[str, float]:
    """The largest relative error under each executor."""
    path, cases = model.path(random_weights=random_weights), _cases(model)
    session = peers.onnxruntime_session(path, threads=0)
    names = [output.name for output in session.get_outputs()]

    def theirs(inputs: Arrays) -> Arrays:
        return dict(zip(names, session.run(None, inputs), strict=True))

    expected = [theirs(inputs) for inputs in cases]
    worst = {}
    for executor in EXECUTOR_NAMES:
        with dfrt.compile(path, backend=backend, executor=executor) as compiled:
            errors = list(map(relative_error, map(compiled.run, cases), expected))
            if model.make_inputs is feeds.gpt2_step:
                errors += _decoding_errors(model, compiled.run, theirs)
        worst[executor] = float(np.max(errors))
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Models: {', '.join(MODELS)}.")
    parser.add_argument("models", nargs="*", type=model_named, metavar="MODEL", help="default: all")
    parser.add_argument("--backend", default="cpu", help="default: cpu")
    parser.add_argument("--random-weights", action="store_true", help="use no network")
    options = parser.parse_args()
    failures = 0
    for model in options.models or MODELS.values():
        tolerance = QUANTISED_TOLERANCE if model.quantised else TOLERANCE
        try:
            errors = worst_errors(model, options.backend, options.random_weights)
        except dfrt.Error as error:
            agrees, details = False, str(error)
        else:
            agrees = all(error < tolerance for error in errors.values())
            details = "  ".join(f"{executor} {error:.1e}" for executor, error in errors.items())
        print(f"{model.name:24}{'ok' if agrees else 'FAILED':8}{details}", flush=True)
        failures += not agrees
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
