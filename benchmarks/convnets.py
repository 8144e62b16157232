"""Two convolutional networks that transformers lacks, written here to spare timm and torchvision."""

import torch
from torch import Tensor, nn


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def _conv_norm_relu(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(_conv(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs), nn.ReLU())


def _pool(stride: int) -> nn.MaxPool2d:
    return nn.MaxPool2d(3, stride, padding=1)


class _Branches(nn.Module):
    """An Inception block: four branches over one input, concatenated."""

    def __init__(self, inputs: int, one: int, three: tuple[int, int], five: tuple[int, int], pooled: int):
        super().__init__()
        self.branches = nn.ModuleList(
            [
                _conv_norm_relu(inputs, one, 1),
                nn.Sequential(_conv_norm_relu(inputs, three[0], 1), _conv_norm_relu(*three, 3)),
                nn.Sequential(_conv_norm_relu(inputs, five[0], 1), _conv_norm_relu(*five, 5)),
                nn.Sequential(_pool(1), _conv_norm_relu(inputs, pooled, 1)),
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


def inception() -> nn.Module:
    """GoogLeNet (Inception v1), with a batch norm after each convolution."""
    return nn.Sequential(
        _conv_norm_relu(3, 64, 7, stride=2),
        _pool(2),
        _conv_norm_relu(64, 64, 1),
        _conv_norm_relu(64, 192, 3),
        _pool(2),
        _Branches(192, 64, (96, 128), (16, 32), 32),
        _Branches(256, 128, (128, 192), (32, 96), 64),
        _pool(2),
        _Branches(480, 192, (96, 208), (16, 48), 64),
        _Branches(512, 160, (112, 224), (24, 64), 64),
        _Branches(512, 128, (128, 256), (24, 64), 64),
        _Branches(512, 112, (144, 288), (32, 64), 64),
        _Branches(528, 256, (160, 320), (32, 128), 128),
        _pool(2),
        _Branches(832, 256, (160, 320), (32, 128), 128),
        _Branches(832, 384, (192, 384), (48, 128), 128),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(1024, 1000),
    )


def _layers(**layers: nn.Module) -> nn.Sequential:
    """Layers in sequence, under the names that a checkpoint gives them."""
    sequence = nn.Sequential()
    for name, layer in layers.items():
        sequence.add_module(name, layer)
    return sequence


class _SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int):
        super().__init__()
        self.conv_reduce = nn.Conv2d(channels, squeezed, 1)
        self.conv_expand = nn.Conv2d(squeezed, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        squeezed = self.conv_reduce(x.mean((2, 3), keepdim=True)).relu()
        return x * nn.functional.hardsigmoid(self.conv_expand(squeezed))


class _InvertedResidual(nn.Module):
    def __init__(
        self, inputs: int, wide: int, outputs: int, kernel: int, stride: int, squeezed: int, act: nn.Module
    ):
        super().__init__()
        self.conv_pw, self.bn1 = _conv(inputs, wide, 1), nn.BatchNorm2d(wide)
        self.conv_dw, self.bn2 = _conv(wide, wide, kernel, stride, groups=wide), nn.BatchNorm2d(wide)
        self.se = _SqueezeExcite(wide, squeezed) if squeezed else nn.Identity()
        self.conv_pwl, self.bn3 = _conv(wide, outputs, 1), nn.BatchNorm2d(outputs)
        self.act = act
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.bn1(self.conv_pw(x)))
        y = self.act(self.bn2(self.conv_dw(y)))
        y = self.bn3(self.conv_pwl(self.se(y)))
        return y + x if self.has_shortcut else y


def mobilenetv3_small() -> nn.Module:
    """MobileNetV3-Small, with the parameter names of timm's `mobilenetv3_small_100` checkpoints."""
    block, relu, swish = _InvertedResidual, nn.ReLU(), nn.Hardswish()
    first = _layers(
        conv_dw=_conv(16, 16, 3, stride=2, groups=16),
        bn1=nn.BatchNorm2d(16),
        act=relu,
        se=_SqueezeExcite(16, 8),
        conv_pw=_conv(16, 16, 1),
        bn2=nn.BatchNorm2d(16),
    )
    stages: list[list[nn.Module]] = [
        [first],
        [block(16, 72, 24, 3, 2, 0, relu), block(24, 88, 24, 3, 1, 0, relu)],
        [block(24, 96, 40, 5, 2, 24, swish), *(block(40, 240, 40, 5, 1, 64, swish) for _ in range(2))],
        [block(40, 120, 48, 5, 1, 32, swish), block(48, 144, 48, 5, 1, 40, swish)],
        [block(48, 288, 96, 5, 2, 72, swish), *(block(96, 576, 96, 5, 1, 144, swish) for _ in range(2))],
        [_layers(conv=_conv(96, 576, 1), bn1=nn.BatchNorm2d(576), act=swish)],
    ]
    return _layers(
        conv_stem=_conv(3, 16, 3, stride=2),
        bn1=nn.BatchNorm2d(16),
        act1=swish,
        blocks=nn.Sequential(*(nn.Sequential(*stage) for stage in stages)),
        pool=nn.AdaptiveAvgPool2d(1),
        conv_head=nn.Conv2d(576, 1024, 1),
        act2=swish,
        flatten=nn.Flatten(),
        classifier=nn.Linear(1024, 1000),
    )
