"""The benchmark models: where each file comes from, and inputs for it.

    path, inputs = MODELS["minilm"].path(), MODELS["minilm"].inputs(batch=32, size=64)

`python -m benchmarks.models [NAME...]` makes the files ahead of time and prints their paths.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import platformdirs

from benchmarks import feeds

CACHE = platformdirs.user_cache_path("dataflow-rt-benchmarks")


@dataclass(frozen=True)
class Model:
    name: str
    network: str  # a key of benchmarks.networks.NETWORKS
    make_inputs: Callable[[feeds.Request], feeds.Arrays]
    size: int  # the default for `inputs`
    resizable: bool = True
    published: tuple[str, str] | None = None  # an ONNX file on the Hugging Face hub: repository, file name
    resnet: str | None = None  # a repository there, whose checkpoint benchmarks.resnets reads
    dynamo: bool = False
    quantised: bool = False

    def path(self, *, random_weights: bool = False) -> Path:
        """The ONNX file, downloaded or exported on first use. Random weights need no network."""
        path = CACHE / f"{self.name}{'-random' if random_weights else ''}.onnx"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                draft = Path(folder, path.name)
                self._write(draft, random_weights)
                draft.replace(path)
        return path

    def inputs(
        self,
        batch: int = 1,
        size: int | None = None,
        *,
        past: int = 127,
        varied_masks: bool = False,
        seed: int = 0,
    ) -> feeds.Arrays:
        """Seeded inputs, with the batch first in every array.

        `size` is an image's side, or a count of tokens or sound samples; a model that is not `resizable`
        keeps its own. `past` counts the tokens in a key-value cache. `varied_masks` pads every text but
        the first to a length of its own.
        """
        size = size if size and self.resizable else self.size
        return self.make_inputs(feeds.Request(np.random.default_rng(seed), batch, size, past, varied_masks))

    def _write(self, path: Path, random_weights: bool) -> None:
        if self.published and not random_weights:
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(*self.published), path)
            return
        if self.resnet and not random_weights:
            from benchmarks.resnets import write_resnet

            write_resnet(self.resnet, path)
            return
        if not find_spec("torch"):
            raise ModuleNotFoundError(f'{self.name} is exported from PyTorch: run pip install ".[bench-all]"')
        # Another process, so that PyTorch's threads and memory never share one with a timing.
        command = [sys.executable, "-m", "benchmarks.export", self.name, str(path)]
        if random_weights:
            command.append("--random-weights")
        subprocess.run(command, check=True, cwd=Path(__file__).parent.parent, stdout=2)


_MINILM = "Xenova/all-MiniLM-L6-v2"
_FLOAT_MODELS = (
    Model("resnet18", "resnet18", feeds.images, 224, resnet="microsoft/resnet-18"),
    Model("resnet50", "resnet50", feeds.images, 224, resnet="microsoft/resnet-50"),
    Model("minilm", "minilm", feeds.sentences, 128, published=(_MINILM, "onnx/model.onnx")),
    Model("inception", "inception", feeds.images, 224),
    Model("mobilenetv3", "mobilenetv3", feeds.images, 224),
    Model("vit", "vit", feeds.images, 224, resizable=False),
    Model("bert", "bert", feeds.sentences, 128),
    Model("distilgpt2", "distilgpt2", feeds.gpt2_step, 1),
    Model("whisper-encoder", "whisper-encoder", feeds.spectrograms, 3000, resizable=False),
    Model("whisper-decoder", "whisper-decoder", feeds.transcripts, 16),
    Model("detr", "detr", feeds.images, 480),
    Model("wav2vec2", "wav2vec2", feeds.waveforms, 64000),
)
_MINILM_INT8 = Model(
    "minilm-int8", "minilm", feeds.sentences, 128,
    published=(_MINILM, "onnx/model_quantized.onnx"), quantised=True,
)  # fmt: skip
_FROM_DYNAMO = (
    replace(m, name=f"{m.name}-dynamo", published=None, resnet=None, dynamo=True) for m in _FLOAT_MODELS
)

MODELS = {model.name: model for model in (*_FLOAT_MODELS, _MINILM_INT8, *_FROM_DYNAMO)}


def model_named(name: str) -> Model:
    """The `type` of a command-line argument that names a model."""
    if name not in MODELS:
        raise argparse.ArgumentTypeError(f"no model is called {name!r}; choose from {', '.join(MODELS)}")
    return MODELS[name]


def main() -> None:
    parser = argparse.ArgumentParser(description="Download or export benchmark models and print their paths.")
    parser.add_argument("models", nargs="*", type=model_named, metavar="MODEL", help="default: all")
    parser.add_argument("--random-weights", action="store_true", help="use no network")
    options = parser.parse_args()
    for model in options.models or MODELS.values():
        print(model.path(random_weights=options.random_weights), flush=True)


if __name__ == "__main__":
    main()
