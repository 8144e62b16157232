"""Seeded inputs for the benchmark models, in the ranges that their preprocessing produces."""

from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]

GPT2_LAYERS, GPT2_HEADS, GPT2_HEAD_SIZE = 6, 12, 64
GPT2_CACHE = tuple(f"{layer}.{part}" for layer in range(GPT2_LAYERS) for part in ("key", "value"))


@dataclass(frozen=True)
class Request:
    """The inputs to make. `Model.inputs` says what each field means."""

    rng: np.random.Generator
    batch: int
    size: int
    past: int
    varied_masks: bool

    def normal(self, *row_shape: int) -> np.ndarray:
        return self.rng.standard_normal((self.batch, *row_shape), dtype=np.float32)

    def tokens(self, low: int, high: int) -> np.ndarray:
        return self.rng.integers(low, high, (self.batch, self.size), dtype=np.int64)

    def mask(self, length: int) -> np.ndarray:
        """Ones, then padding. The first row is full, as the longest text of a real batch is."""
        lengths = np.full(self.batch, length)
        if self.varied_masks:
            lengths[1:] = self.rng.integers(max(1, length // 4), length + 1, lengths[1:].shape)
        return (np.arange(length) < lengths[:, None]).astype(np.int64)


def images(request: Request) -> Arrays:
    """Normalised pictures: patches of flat colour under fine noise, so that rows get different classes."""
    size, patch = request.size, 16
    patches = -(-size // patch)
    colours = request.normal(3, patches, patches).repeat(patch, 2).repeat(patch, 3)
    return {"pixel_values": 0.9 * colours[:, :, :size, :size] + 0.4 * request.normal(3, size, size)}


def sentences(request: Request) -> Arrays:
    """Words of BERT's uncased vocabulary between [CLS] and [SEP], padded on the right."""
    mask = request.mask(request.size)
    ids = request.tokens(1996, 29612) * mask
    ids[np.arange(request.batch), mask.sum(1) - 1] = 102
    ids[:, 0] = 101
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def gpt2_step(request: Request) -> Arrays:
    """New tokens after a cache of earlier ones, padded on the left as generation does."""
    mask = request.mask(request.past + request.size)[:, ::-1].copy()
    positions = np.maximum(mask.cumsum(1) - 1, 0)[:, request.past :].copy()
    cache = {
        f"past_key_values.{name}": request.normal(GPT2_HEADS, request.past, GPT2_HEAD_SIZE)
        for name in GPT2_CACHE
    }
    return {"input_ids": request.tokens(0, 50256), "attention_mask": mask, "position_ids": positions, **cache}


def spectrograms(request: Request) -> Arrays:
    """Ten seconds of syllable-like bursts, then the silence with which Whisper pads a clip to thirty."""
    silence, syllables, frames_per_syllable = -0.6, 50, 20
    tilt = np.linspace(0.4, -0.4, 80, dtype=np.float32)[:, None]
    bursts = 0.2 * request.normal(10, syllables).repeat(8, 1) + 0.3 * request.normal(1, syllables)
    speech = (tilt + bursts).repeat(frames_per_syllable, 2)
    speech += 0.1 * request.normal(*speech.shape[1:])
    features = np.full((request.batch, 80, request.size), silence, np.float32)
    features[:, :, : speech.shape[2]] = np.maximum(speech, silence)
    return {"input_features": features}


def transcripts(request: Request) -> Arrays:
    """Whisper's start-of-transcript token and some text, beside an encoding of 30 seconds of sound."""
    ids = request.tokens(0, 50257)
    ids[:, 0] = 50258
    return {"input_ids": ids, "encoder_hidden_states": request.normal(1500, 384)}


def waveforms(request: Request) -> Arrays:
    return {"input_values": request.normal(request.size)}
