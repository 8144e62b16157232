"""The settings of a job, checked once. They are the options of the command, with underscores."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from dataflow_rt.errors import Error
from dataflow_rt.options import check_choice

FORMATS = ("parquet", "csv", "tsv", "jsonl", "npy", "npz", "images")
POOLS = ("mean", "cls")
FITS = ("crop", "stretch")
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
SCORES = ("softmax", "sigmoid", "raw")

RowFunction = Callable[[dict[str, Any]], Any]
Settings = TypeVar("Settings")

_CHOICES = {"pool": POOLS, "fit": FITS, "interpolation": INTERPOLATIONS, "scores": SCORES}
_COUNTS = ("max_length", "top_k", "batch_size")
_ONLY_WITH = {
    "text": ("text_pair", "tokenizer", "max_length", "prefix"),
    "image": ("image_size", "fit", "crop_fraction", "interpolation", "mean", "std"),
}


@dataclass(frozen=True)
class Recipe:
    """How a row becomes the model's inputs, and how its outputs become columns."""

    inputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    keep: Sequence[str] = ()
    real_values: bool = False
    decimal_comma: bool = False
    batch_size: int | None = None

    text: str | None = None
    text_pair: str | None = None
    tokenizer: str | None = None
    max_length: int | None = None
    prefix: str | None = None
    pool: str | None = None
    normalize: bool = False

    image: str | None = None
    image_size: Sequence[int] = ()
    fit: str | None = None
    crop_fraction: float | None = None
    interpolation: str | None = None
    mean: Sequence[float] = ()
    std: Sequence[float] = ()

    top_k: int | None = None
    labels: str | Sequence[str] | None = None
    scores: str | None = None

    preprocess: RowFunction | None = None
    postprocess: RowFunction | None = None

    def __post_init__(self) -> None:
        tidy: dict[str, Any] = {"inputs": {name: _several(value) for name, value in self.inputs.items()}}
        tidy |= {x: _several(getattr(self, x)) for x in ("outputs", "keep", "image_size")}
        tidy |= {x: tuple(map(float, _several(getattr(self, x)))) for x in ("mean", "std")}
        for name in ("tokenizer", "labels"):
            if isinstance(value := getattr(self, name), os.PathLike):
                tidy[name] = os.fspath(value)
        if not isinstance(self.labels, str | os.PathLike | None):
            tidy["labels"] = tuple(self.labels)
        vars(self).update(tidy)
        self._check_values()
        self._check_combinations()

    @property
    def classifies(self) -> bool:
        return self.top_k is not None or self.labels is not None

    def check_complete(self) -> None:
        """For once the source is known, since a folder of images implies `image`."""
        for leader, followers in _ONLY_WITH.items():
            given = [name for name in followers if getattr(self, name) not in (None, ())]
            if given and getattr(self, leader) is None:
                raise Error(f"{option(given[0])} applies only with {option(leader)} COLUMN")

    def _check_values(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None:
                check_choice(option(name), value, choices)
        for name in _COUNTS:
            check_count(name, getattr(self, name))
        for side in self.image_size:
            check_count("image_size", side)
        if len(self.image_size) > 2:
            raise Error(f"--image-size is a side, or a height and a width, not {self.image_size}")
        if self.crop_fraction is not None and not 0 < self.crop_fraction <= 1:
            raise Error(f"--crop-fraction must be above 0 and at most 1, not {self.crop_fraction}")
        if not all(value > 0 for value in self.std):
            raise Error(f"--std must be positive, not {self.std}")
        for name in ("preprocess", "postprocess"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise Error(f"{name} must be a function, not {getattr(self, name)!r}")

    def _check_combinations(self) -> None:
        for rivals in (("text", "image", "inputs", "preprocess"), ("pool", "top_k"), ("pool", "labels")):
            given = [option(name) for name in rivals if getattr(self, name)]
            if len(given) > 1:
                raise Error(f"{given[0]} and {given[1]} cannot be combined")
        if self.classifies and (self.normalize or self.postprocess):
            raise Error("--top-k and --labels cannot be combined with --normalize or --postprocess")
        if self.scores and not self.classifies:
            raise Error("--scores applies only with --top-k or --labels")


@dataclass(frozen=True)
class Reading:
    """How the source's files are read."""

    format: str | None = None
    separator: str | None = None
    skip_rows: int | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_count("skip_rows", self.skip_rows, least=0)
        if self.format is not None:
            check_choice("--format", self.format, FORMATS)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise Error(f"there is no encoding {self.encoding!r}; try cp1252, utf-16 or utf-8") from None


def option(name: str) -> str:
    """A setting as the command spells it."""
    return "--" + {"inputs": "input", "outputs": "output"}.get(name, name).replace("_", "-")


def check_count(name: str, value: object, least: int = 1) -> None:
    if value is not None and (not isinstance(value, int) or value < least):
        raise Error(f"{option(name)} must be a whole number of {least} or more, not {value!r}")


def take_settings(kind: type[Settings], settings: dict[str, Any]) -> Settings:
    """Make a dataclass from those of the settings that are its fields, and remove them."""
    names = [x.name for x in fields(kind) if x.name in settings]  # type: ignore[arg-type]
    return kind(**{name: value for name in names if (value := settings.pop(name)) is not None})


def _several(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
