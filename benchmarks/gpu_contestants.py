"""One contestant of the GPU benchmark, in a process of its own, so that its memory and start-up are its own.

It gets ready, reports, and then times one kind of call for each line that it reads.
"""

import fcntl
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.feeds import Arrays
from benchmarks.models import MODELS
from benchmarks.timing import Call, interleave

OURS, REFERENCE = "ours", "reference"
TORCH_MODES = ("eager", "reduce-overhead", "max-autotune")


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    precision: str = "float16"
    size: int | None = None
    varied_masks: bool = False

    def inputs(self) -> Arrays:
        return MODELS[self.model].inputs(self.batch, self.size, varied_masks=self.varied_masks)


@dataclass(frozen=True)
class Ready:
    """Calls that return when the GPU has finished, and the first output."""

    on_device: Call
    host_to_host: Callable[[], np.ndarray]


@contextmanager
def alone_on_the_card(folder: Path) -> Iterator[None]:
    """For choosing kernels by timing, while other contestants are still compiling."""
    with (folder / "card.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def prepare_ours(case: Case, folder: Path) -> Ready:
    import cupy

    import dataflow_rt as dfrt

    inputs = case.inputs()
    model = dfrt.compile(MODELS[case.model].path(random_weights=True), "cuda", precision=case.precision)
    on_device = {name: cupy.asarray(array) for name, array in inputs.items()}
    with alone_on_the_card(folder):
        model.run(on_device)
    assert "torch" not in sys.modules
    # A run has finished when it returns.
    return Ready(lambda: model.run(on_device), lambda: next(iter(model.run(inputs).values())))


def _torch_function(case: Case, dtype: Any) -> tuple[Callable[..., Any], Callable[[Arrays], list[Any]]]:
    """The network at its leanest: channels-last images of its own type, and no mask where none is padded."""
    import torch

    from benchmarks import networks

    module: Any = networks.build(MODELS[case.model], random_weights=True).module.to("cuda", dtype)

    # Transformers run as bare layers, since the whole models turn to a slow attention under capture.
    def classify_patches(images: Any) -> tuple[Any]:
        hidden = module.vit.embeddings(images)
        for layer in module.vit.layers:
            hidden = layer(hidden)
        return (module.classifier(module.vit.layernorm(hidden)[:, 0]),)

    if "pixel_values" in MODELS[case.model].inputs():
        module.to(memory_format=torch.channels_last)

        def upload_images(inputs: Arrays) -> list[Any]:
            return [
                torch.from_numpy(inputs["pixel_values"]).cuda().to(dtype, memory_format=torch.channels_last)
            ]

        return classify_patches if case.model == "vit" else lambda x: (module(x).logits,), upload_images

    def encode(ids: Any, types: Any, mask: Any = None) -> tuple[Any, ...]:
        hidden = module.embeddings(input_ids=ids, token_type_ids=types)
        mask = None if mask is None else mask.bool()[:, None, None, :]
        hidden = module.encoder(hidden, attention_mask=mask).last_hidden_state
        return (hidden, module.pooler(hidden)) if case.model == "bert" else (hidden,)

    names = ["input_ids", "token_type_ids", *["attention_mask"] * case.varied_masks]
    return encode, lambda inputs: [torch.from_numpy(inputs[name]).cuda() for name in names]


def prepare_torch(case: Case, folder: Path, mode: str) -> Ready:
    import torch
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = config.freezing = mode != REFERENCE
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = case.precision == "tf32"
    dtype = torch.float64 if mode == REFERENCE else getattr(torch, case.precision.replace("tf32", "float32"))
    function, upload = _torch_function(case, dtype)
    inputs = case.inputs()
    on_device = upload(inputs)
    with alone_on_the_card(folder):  # cuDNN's choices carry over to the compiled function.
        function(*on_device)
        torch.cuda.synchronize()
    if mode in TORCH_MODES[1:]:
        benchmarker.benchmark_gpu = alone_on_the_card(folder)(benchmarker.benchmark_gpu)
        function = torch.compile(function, mode=mode)

    def call(arguments: list[Any] = on_device) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        outputs = function(*arguments)
        torch.cuda.synchronize()
        return outputs

    for _ in range(4 * (mode != REFERENCE)):
        call()
    torch.cuda.empty_cache()
    return Ready(call, lambda: call(upload(inputs))[0].float().cpu().numpy())


def device_bytes() -> int:
    """What the driver says that this process holds, its context and libraries included."""
    import pynvml

    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(process.usedGpuMemory or 0 for process in processes if process.pid == os.getpid())


@contextmanager
def sampling_memory(samples: list[int]) -> Iterator[None]:
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            samples.append(device_bytes())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def main() -> None:
    contestant, case, output = sys.argv[1], Case(**json.loads(sys.argv[2])), Path(sys.argv[3])
    replies, sys.stdout = sys.stdout, sys.stderr
    start, samples = time.perf_counter(), [0]
    if contestant == OURS:  # Ours counts its peak, tuning included, and PyTorch only what it keeps.
        with sampling_memory(samples):
            ready = prepare_ours(case, output.parent)
    else:
        ready = prepare_torch(case, output.parent, contestant)
    seconds = time.perf_counter() - start
    ready.on_device()
    nbytes = max(*samples, device_bytes())
    np.save(output, ready.host_to_host())
    print(json.dumps({"seconds": seconds, "bytes": nbytes}), file=replies, flush=True)
    for kind in sys.stdin:
        print(interleave({"": getattr(ready, kind.strip())}, 1, 0.04)[""], file=replies, flush=True)


if __name__ == "__main__":
    main()
