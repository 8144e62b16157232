"""Signals and forks, in a process of their own: `python -m tests.core.ordeals ORDEAL EXECUTOR [ROUNDS]`."""

import faulthandler
import os
import random
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from queue import SimpleQueue

import dataflow_rt as dfrt
from tests.core.checks import assert_close, reference
from tests.core.models import layers, layers_inputs

GRAPH = layers()
INPUTS = layers_inputs(3000)
EXPECTED = reference(GRAPH, INPUTS)
HANG_SECONDS = 60


def call(model, rng, wait=True):
    """Small, long enough for helper threads, or of a new shape; and directly or through the queue."""
    batch = rng.choice([1, 1, 2, 3000, rng.randrange(3000)])
    inputs = {name: x[:batch] for name, x in INPUTS.items()}
    if rng.random() < 0.7:
        return model.run(inputs)
    future = model.submit(inputs)
    return future.result() if wait else None


def check(outputs):
    assert_close(outputs, {name: y[: len(outputs[name])] for name, y in EXPECTED.items()})


def interrupts(models, rounds=150):
    rng, delays = random.Random(0), SimpleQueue()

    def press():
        while True:
            time.sleep(delays.get())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Python drops an exception that lands in a finaliser, so that press is made again.
    sys.unraisablehook = lambda _: delays.put(0.001)
    sys.setswitchinterval(1e-5)
    for _ in range(rounds):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        model = rng.choice(models)
        with suppress(KeyboardInterrupt):
            delays.put(rng.random() * 0.004)
            while True:
                call(model, rng, wait=False)  # Waiting on a Future is the standard library's affair.
        check(call(model, rng))


def forks(models, rounds=12):
    done, results = threading.Event(), []

    def keep_busy(rng):
        while not done.is_set():
            call(rng.choice(models), rng)
        results.append(call(models[0], rng))

    threads = [
        threading.Thread(target=keep_busy, args=[random.Random(seed)], daemon=True) for seed in range(3)
    ]
    sys.setswitchinterval(1e-5)
    for turn in range(rounds):
        if turn == 2:  # The first forks find the model idle.
            for thread in threads:
                thread.start()
        if not (child := os.fork()):
            _check_and_exit(models, random.Random(turn))
        assert os.waitpid(child, 0)[1] == 0
    done.set()
    for thread in threads:
        thread.join()
    assert len(results) == len(threads)
    for outputs in results:
        check(outputs)


def _check_and_exit(models, rng):
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(HANG_SECONDS)
    try:
        for model in models * 3:
            check(call(model, rng))
        for model in models:
            model.close()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(ordeal, executor, *rounds):
    models = [dfrt.compile(GRAPH, "cpu", executor, granularity, threads=3) for granularity in ("auto", "op")]
    for model in models:
        check(model.submit(INPUTS).result())
    {"interrupts": interrupts, "forks": forks}[ordeal](models, *map(int, rounds))
    for model in models:
        model.close()
    print("survived")


if __name__ == "__main__":
    main(*sys.argv[1:])
