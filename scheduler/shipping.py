"""Sends files from a client to the workers that ask for them.

A worker that misses them says so in an event, and the client answers in small pieces. So the scheduler
never holds more than a piece for each worker, and one that joins late or restarts needs nothing special.
"""

from __future__ import annotations

import logging
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any
from weakref import WeakKeyDictionary, ref

from dataflow_rt.scheduler.errors import Error

PIECE_BYTES = 4 << 20
SILENCE_SECONDS = 60.0

# A file's name, an offset and the bytes there. None follows the last.
Piece = tuple[str, int, bytes] | None

_offered: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
_inboxes: dict[str, SimpleQueue[Piece]] = {}


def current_client() -> Any | None:
    return _from_distributed(lambda distributed: distributed.Client.current())


def current_worker() -> Any | None:
    return _from_distributed(lambda distributed: distributed.get_worker())


def _from_distributed(find: Callable[[Any], Any]) -> Any | None:
    """Whoever has a client or is a worker has imported distributed already."""
    try:
        return find(sys.modules["distributed"]) if "distributed" in sys.modules else None
    except ValueError:
        return None


def offer(client: Any, name: str, files: Sequence[Path]) -> None:
    """Answer requests for `name` with these files, for as long as the client lives."""
    names = _offered.setdefault(client, set())
    if name not in names:
        names.add(name)
        client.subscribe_topic(_topic(name), partial(_answer, ref(client), files))


def receive(worker: Any, name: str, targets: Mapping[str, Path]) -> None:
    """Write each file that is offered under `name` to the target for its own name. Call this from a task."""
    request = uuid.uuid4().hex
    inbox = _inboxes[request] = SimpleQueue()
    try:
        with ExitStack() as stack:
            files = {file_name: stack.enter_context(path.open("wb")) for file_name, path in targets.items()}
            worker.log_event(_topic(name), {"worker": worker.address, "request": request})
            while piece := inbox.get(timeout=SILENCE_SECONDS):
                file_name, offset, data = piece
                files[file_name].seek(offset)  # Two clients with the same files both answer.
                files[file_name].write(data)
    except Empty:
        raise Error(
            f"worker {worker.address} does not have the model, and no client sent it within "
            f"{SILENCE_SECONDS:.0f} s; the client that submits it must be Dask's current one, "
            "and stay connected"
        ) from None
    finally:
        del _inboxes[request]


def _topic(name: str) -> str:
    return f"dataflow-rt-wanted-{name}"


def _answer(client: ref[Any], files: Sequence[Path], event: tuple[float, dict[str, str]]) -> None:
    """This runs on the client's event loop, which must not wait."""
    Thread(target=_send, args=(client(), files, event[1]["worker"], event[1]["request"]), daemon=True).start()


def _send(client: Any, files: Sequence[Path], worker: str, request: str) -> None:
    def deliver(piece: Piece) -> bool:
        run = partial(client.run, _deliver, request, piece, workers=[worker])
        if client.asynchronous:
            from distributed.utils import sync

            return sync(client.loop, run)[worker]
        return run()[worker]

    try:
        for path in files:
            with path.open("rb") as file:
                for offset in range(0, max(path.stat().st_size, 1), PIECE_BYTES):
                    if not deliver((path.name, offset, file.read(PIECE_BYTES))):
                        return
        deliver(None)
    except OSError as cause:  # Whoever replaces a worker that died asks again.
        logging.getLogger(__name__).warning("cannot send the model to %s: %s", worker, cause)


def _deliver(request: str, piece: Piece) -> bool:
    """Whether the worker still waits for pieces."""
    inbox = _inboxes.get(request)
    if inbox is not None:
        inbox.put(piece)
    return inbox is not None
