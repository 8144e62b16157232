"""Time a text job and a JPEG job on a GPU, beside tuned PyTorch DataLoader loops on the same cores.

Weights, tokenizer, texts and photos are generated, so no network is needed. Each side reads the source and
writes Parquet, in float16. Each runs twice in this process: the first run includes its warming up.
`--device cpu` tries it out without a GPU.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch.utils.data import DataLoader

import dataflow_rt as dfrt
from benchmarks import networks, timing
from benchmarks.batch import read_vectors
from benchmarks.models import MODELS
from dataflow_rt.batch.encoders.scaling import IMAGENET_MEAN, IMAGENET_STD
from dataflow_rt.options import usable_cores

MAX_LENGTH = 256
TEXT_BATCH, IMAGE_BATCH = 512, 128
DISTINCT_PHOTOS = 128
TOLERANCE = 0.03


def _write_texts(folder: Path, count: int) -> None:
    """Texts with the lengths of docstrings, from 600,000 words of Zipf's frequencies."""
    rng = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    stems, endings = (
        list(dict.fromkeys("".join(rng.choice(letters, size)) for size in sizes))
        for sizes in (rng.integers(3, 9, 15_000), rng.integers(2, 4, 40))
    )
    words = [stem + ending for ending in ["", *endings] for stem in stems]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *stems, *letters, *(f"##{x}" for x in letters + endings)]
    tokenizer = Tokenizer(
        models.WordPiece({str(x): index for index, x in enumerate(pieces)}, unk_token="[UNK]")
    )
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(pieces[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    lengths = np.minimum(rng.lognormal(3.3, 1.0, count).astype(int) + 1, 600)
    drawn = np.array(words, object)[(len(words) ** rng.random(lengths.sum())).astype(int) - 1]
    texts = pa.array([" ".join(text) for text in np.split(drawn, lengths.cumsum()[:-1])])
    pq.write_table(pa.table({"text": texts}), folder / "texts.parquet")


def _write_photos(folder: Path, count: int) -> None:
    """Smooth colour under some grain, of ImageNet's usual size. Most files are links to a few."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for index in range(count):
        path = folder / f"{index:07}.jpg"
        if index >= DISTINCT_PHOTOS:
            os.link(folder / f"{index % DISTINCT_PHOTOS:07}.jpg", path)
            continue
        smooth = Image.fromarray(rng.integers(0, 220, (12, 16, 3), np.uint8)).resize((500, 375))
        Image.fromarray(np.asarray(smooth) + rng.integers(0, 32, (375, 500, 1), np.uint8)).save(
            path, quality=90
        )


def _tokenize(tokenizer: Tokenizer, texts: list[str]) -> torch.Tensor:
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    batch = np.zeros((len(ids), -(-max(map(len, ids)) // 8) * 8), np.int64)
    for row, tokens in zip(batch, ids, strict=True):
        row[: len(tokens)] = tokens
    return torch.from_numpy(batch)


def _decode(paths: list[Path]) -> torch.Tensor:
    """The usual resize and crop, to bytes. Scaling is left to the GPU."""
    batch = np.empty((len(paths), 224, 224, 3), np.uint8)
    for pixels, path in zip(batch, paths, strict=True):
        image = Image.open(path).convert("RGB")
        side = 0.875 * min(image.size)
        left, top = (image.width - side) / 2, (image.height - side) / 2
        pixels[:] = image.resize((224, 224), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    return torch.from_numpy(batch)


@torch.inference_mode()
def _loop(items: list[Any], size: int, load: Any, step: Callable[[Any], Any], device: str) -> np.ndarray:
    """Workers load ahead into pinned memory, and nothing waits for the GPU until the end."""
    batches: Iterable[torch.Tensor] = DataLoader(
        items,  # type: ignore[arg-type]
        size,
        collate_fn=load,
        num_workers=max(1, usable_cores() - 1),
        pin_memory=device == "cuda",
        prefetch_factor=4,
    )
    return torch.cat([step(batch.to(device, non_blocking=True)) for batch in batches]).float().cpu().numpy()


def _save(vectors: np.ndarray, name: str, out: Path) -> None:
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    pq.write_table(pa.table({name: column}), out, use_dictionary=False, compression="none")


def _torch_texts(module: Any, folder: Path, device: str, out: Path) -> None:
    texts = pq.read_table(folder / "texts.parquet")["text"].to_pylist()
    order = np.argsort([-len(text) for text in texts])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(MAX_LENGTH)

    def step(ids: torch.Tensor) -> torch.Tensor:
        # The bare encoder, since the whole model looks at its mask and so waits for the GPU.
        mask = ids != 0
        hidden = module.encoder(module.embeddings(ids), attention_mask=mask[:, None, None])[0]
        return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1, dtype=torch.float32))

    size = TEXT_BATCH if device == "cuda" else 16
    vectors = _loop([texts[row] for row in order], size, partial(_tokenize, tokenizer), step, device)
    _save(vectors[np.argsort(order)], "embedding", out)


def _torch_photos(module: Any, folder: Path, device: str, out: Path) -> None:
    tensor = partial(torch.tensor, device=device, dtype=module.dtype)
    mean, std = 255 * tensor(IMAGENET_MEAN), 255 * tensor(IMAGENET_STD)

    def step(pixels: torch.Tensor) -> torch.Tensor:
        return module(((pixels - mean) / std).permute(0, 3, 1, 2)).logits

    _save(_loop(sorted((folder / "photos").iterdir()), IMAGE_BATCH, _decode, step, device), "logits", out)


def _twice(job: Callable[[], object]) -> list[float]:
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - began)
    return seconds


def _compare(name: str, folder: Path, options: argparse.Namespace) -> dict[str, object]:
    on_gpu = options.device == "cuda"
    if name == "text":
        _write_texts(folder, options.texts)
        model, peer, count = MODELS["minilm"], _torch_texts, options.texts
        source, column = "texts.parquet", "embedding"
        settings = {"text": "text", "max_length": MAX_LENGTH, "pool": "mean", "normalize": True}
        settings["tokenizer"] = folder / "tokenizer.json"
    else:
        _write_photos(folder / "photos", options.photos)
        model, peer, count = MODELS["resnet50"], _torch_photos, options.photos
        source, column, settings = "photos", "logits", {}
    gc.collect()  # The loader's forked workers must inherit no garbage that holds GPU memory.
    module = networks.build(model, random_weights=True).module
    module.to(options.device, torch.float16 if on_gpu else torch.float32, memory_format=torch.channels_last)
    theirs = _twice(partial(peer, module, folder, options.device, folder / "peer.parquet"))
    precision = "float16" if on_gpu else "float32"
    with dfrt.compile(model.path(random_weights=True), options.device, precision=precision) as compiled:
        job = partial(
            dfrt.run_batch, compiled, folder / source, folder / "out", overwrite=True, progress=False
        )
        ours = _twice(partial(job, **settings))
    expected, actual = read_vectors(folder / "peer.parquet", column), read_vectors(folder / "out", column)
    error = (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
    row: dict[str, object] = {
        "job": f"{name}, {model.name}",
        "rows": f"{count:,}",
        "PyTorch, rows a second": f"{count / theirs[1]:,.0f}",
        "dataflow-rt, rows a second": f"{count / ours[1]:,.0f}",
        "ratio": timing.ratio(theirs[1], ours[1]),
        "ratio, first run": timing.ratio(theirs[0], ours[0]),
        "difference": f"{error:.0e}",
    }
    print(row, file=sys.stderr, flush=True)
    if not error < TOLERANCE:
        sys.exit(f"the {name} job differs from PyTorch's by {error:.1e}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=["text", "jpeg"], default=["text", "jpeg"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--texts", type=int, default=200_000)
    parser.add_argument("--photos", type=int, default=16_384)
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as folder:
        rows = [_compare(name, Path(folder), options) for name in options.jobs]
    print(timing.report(rows, ["torch"]))
    print(f"\n{torch.cuda.get_device_name() if options.device == 'cuda' else 'No GPU'}.")


if __name__ == "__main__":
    main()
