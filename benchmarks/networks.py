"""The benchmark models in PyTorch, with published or random weights, as modules from tensors to tensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks import convnets, feeds
from benchmarks.models import Model

Tensors = dict[str, Tensor]


def _call_by_keyword(module: nn.Module, inputs: Tensors) -> Tensors:
    return module(**inputs)


def _call_convnet(module: nn.Module, inputs: Tensors) -> Tensors:
    return {"logits": module(inputs["pixel_values"])}


def _call_gpt2(module: Any, inputs: Tensors) -> Tensors:
    past = [inputs.pop(f"past_key_values.{name}") for name in feeds.GPT2_CACHE]
    cache: Any = transformers.DynamicCache()
    for layer in range(feeds.GPT2_LAYERS):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    logits = module(**inputs, past_key_values=cache, use_cache=True).logits
    present = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return {"logits": logits} | {f"present.{n}": t for n, t in zip(feeds.GPT2_CACHE, present, strict=True)}


def _call_whisper_encoder(module: Any, inputs: Tensors) -> Tensors:
    return module.model.encoder(**inputs)


def _call_whisper_decoder(module: Any, inputs: Tensors) -> Tensors:
    # With no mask, transformers looks for packed sequences with an operator that TorchScript cannot export.
    mask = torch.ones_like(inputs["input_ids"])
    hidden = module.model.decoder(**inputs, attention_mask=mask, use_cache=False).last_hidden_state
    return {"logits": module.proj_out(hidden)}


def _transformer(class_name: str, repository: str, random_weights: bool, **settings: Any) -> nn.Module:
    """`settings` holds what the published configuration changes from the class's defaults."""
    network = getattr(transformers, class_name)
    if random_weights:
        return network(network.config_class(**settings))
    return network.from_pretrained(repository)


def _mobilenetv3(random_weights: bool) -> nn.Module:
    module = convnets.mobilenetv3_small()
    if not random_weights:
        weights = hf_hub_download("timm/mobilenetv3_small_100.lamb_in1k", "model.safetensors")
        module.load_state_dict(load_file(weights))
    return module


def _detr(random_weights: bool) -> nn.Module:
    """DETR on transformers' own ResNet-50: the published configuration asks for timm's, which is the same."""
    backbone = {"model_type": "resnet", "out_features": ["stage4"]}
    network: Any = transformers.DetrForObjectDetection
    config = network.config_class(backbone_config=backbone, num_labels=91)
    if random_weights:
        return network(config)
    published = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    weights = {_from_timm_name(name): tensor for name, tensor in published.items()}
    module, report = network.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"DETR's checkpoint has no weights for {sorted(report['missing_keys'])}")
    return module


def _from_timm_name(name: str) -> str:
    for pattern, replacement in _TIMM_RESNET_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


_TIMM_RESNET_NAMES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"model\.conv1\.", "model.embedder.embedder.convolution."),
    (r"model\.bn1\.", "model.embedder.embedder.normalization."),
    (r"\.layer(\d)\.", lambda match: f".encoder.stages.{int(match[1]) - 1}.layers."),
    (r"\.conv(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.normalization."),
    (r"\.downsample\.0\.", ".shortcut.convolution."),
    (r"\.downsample\.1\.", ".shortcut.normalization."),
)


@dataclass(frozen=True)
class Network:
    load: Callable[[bool], nn.Module]  # takes `random_weights`
    outputs: tuple[str, ...] = ("logits",)
    call: Callable[[Any, Tensors], Tensors] = _call_by_keyword
    pretrained: bool = True


_HIDDEN = ("last_hidden_state",)
_resnet = partial(_transformer, "ResNetForImageClassification", num_labels=1000)
_whisper = partial(_transformer, "WhisperForConditionalGeneration", "openai/whisper-tiny")

NETWORKS = {
    "resnet18": Network(
        partial(
            _resnet,
            "microsoft/resnet-18",
            layer_type="basic",
            depths=[2, 2, 2, 2],
            hidden_sizes=[64, 128, 256, 512],
        )
    ),
    "resnet50": Network(partial(_resnet, "microsoft/resnet-50")),
    "minilm": Network(
        partial(
            _transformer,
            "BertModel",
            "sentence-transformers/all-MiniLM-L6-v2",
            hidden_size=384,
            num_hidden_layers=6,
            intermediate_size=1536,
        ),
        _HIDDEN,
    ),
    "inception": Network(lambda _: convnets.inception(), call=_call_convnet, pretrained=False),
    "mobilenetv3": Network(_mobilenetv3, call=_call_convnet),
    "vit": Network(
        partial(_transformer, "ViTForImageClassification", "google/vit-base-patch16-224", num_labels=1000)
    ),
    "bert": Network(
        partial(_transformer, "BertModel", "google-bert/bert-base-uncased"), (*_HIDDEN, "pooler_output")
    ),
    "distilgpt2": Network(
        partial(_transformer, "GPT2LMHeadModel", "distilbert/distilgpt2", n_layer=feeds.GPT2_LAYERS),
        ("logits", *(f"present.{name}" for name in feeds.GPT2_CACHE)),
        _call_gpt2,
    ),
    "whisper-encoder": Network(_whisper, _HIDDEN, _call_whisper_encoder),
    "whisper-decoder": Network(_whisper, call=_call_whisper_decoder),
    "detr": Network(_detr, ("logits", "pred_boxes")),
    "wav2vec2": Network(partial(_transformer, "Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h")),
}


class Positional(nn.Module):
    """A network whose arguments and results are the ONNX file's inputs and outputs, in order."""

    def __init__(self, module: nn.Module, network: Network, input_names: list[str]):
        super().__init__()
        self.module, self.network, self.input_names = module, network, input_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = self.network.call(self.module, dict(zip(self.input_names, inputs, strict=True)))
        return tuple(results[name] for name in self.network.outputs)


@torch.no_grad()
def _imitate_training(module: nn.Module, inputs: list[Tensor]) -> None:
    """Give random weights distinct biases and scales, and batch norms that keep activations near 1."""
    for name, parameter in module.named_parameters():
        if parameter.ndim == 1:
            parameter.uniform_(*((0.0, 0.2) if name.endswith("bias") else (0.5, 1.0)))
    norms = [norm for norm in module.modules() if isinstance(norm, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        module(*inputs)
        module.eval()


def build(model: Model, *, random_weights: bool = False) -> Positional:
    """The module that `model` is exported from. Random weights are the same on every call."""
    network, inputs = NETWORKS[model.network], model.inputs(batch=4)
    torch.manual_seed(0)
    module = Positional(network.load(random_weights), network, list(inputs)).eval()
    if random_weights or not network.pretrained:
        _imitate_training(module, [torch.from_numpy(array) for array in inputs.values()])
    return module
