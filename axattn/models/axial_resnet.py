"""Axial-ResNet, numerically equivalent to upstream and with the same state-dict keys.

Feature maps are channels-last in memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional as F

from .._core import checks
from ..modules import _batch_norm as bn
from ..modules._features import check_input, to_channels_last
from ..modules._folding import can_fold
from ..modules._pointwise import can_fold_pair, convolve_and_normalize
from ..modules.deeplab import AxialDeepLabAttention
from ._checkpoints import Checkpoint, load_atomically, read_state_dict

# Each stage's output height and width for a 224x224 image. They determine the table sizes.
_STAGE_LENGTHS = 56, 28, 14, 7


class AxialResNet(nn.Module):
    """A ResNet in which height and width attention replace each 3x3 convolution.

    It takes `(B, in_channels, H, W)` for any H and W, and returns `(B, num_classes)`.

    Args:
        depths: The number of blocks in each of the four stages.
        scale: The multiplier of all channel counts. It must be a multiple of 1/8.
        num_classes: With None, the model has no classifier and returns `features(x)`.
        output_stride: The stride of the last stage: 32, or 16 for segmentation.
        span: The span of every attention layer. The paper uses 65 for segmentation.
    """

    def __init__(
        self,
        depths: Sequence[int],
        scale: float,
        num_classes: int | None = 1000,
        *,
        output_stride: int = 32,
        span: int | None = None,
        in_channels: int = 3,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        depths = checks.check_per_axis("depths", depths, 4, minimum=1)
        if checks.check_float("scale", scale, 1 / 8, 4) * 8 % 1:
            raise ValueError(f"scale must be a multiple of 1/8, but is {scale}")
        strides = 1, 2, 2, checks.check_choice("output_stride", output_stride, (16, 32)) // 16
        channels, in_channels = int(64 * scale), checks.check_int("in_channels", in_channels, 1)
        self.conv1 = nn.Conv2d(in_channels, channels, 7, 2, 3, bias=False, **factory_kwargs)
        self.bn1 = nn.BatchNorm2d(channels, **factory_kwargs)
        self.widths = tuple(channels << (2 + stage_index) for stage_index in range(4))
        for stage_index, (depth, stride, out_channels) in enumerate(
            zip(depths, strides, self.widths, strict=True)
        ):
            lengths = _STAGE_LENGTHS[max(0, stage_index - 1)], _STAGE_LENGTHS[stage_index]
            first_distance, later_distance = (None if span else length - 1 for length in lengths)
            blocks = [
                AxialBlock(
                    channels, out_channels // 2, stride, first_distance, span, **factory_kwargs
                )
            ]
            blocks += [
                AxialBlock(
                    out_channels, out_channels // 2, 1, later_distance, span, **factory_kwargs
                )
                for _ in range(1, depth)
            ]
            self.add_module(f"layer{stage_index + 1}", nn.Sequential(*blocks))
            channels = out_channels
        self.fc = None
        if num_classes is not None:
            self.fc = nn.Linear(
                channels, checks.check_int("num_classes", num_classes, 1), **factory_kwargs
            )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            if isinstance(module, AxialBlock):
                nn.init.zeros_(module.bn2.weight)  # the residual branch starts at zero

    def features(self, x: Tensor) -> list[Tensor]:
        """Returns the feature maps of the four stages, channels-last in memory."""
        if not isinstance(x, Proxy):
            check_input(x, None, self.conv1, 1, range(2, 3))
            checks.check_per_axis("each spatial size of x", x.shape[2:], 2, minimum=1)
        feature_maps = [F.max_pool2d(self._apply_stem(to_channels_last(x, 1)), 3, 2, 1).relu_()]
        for stage_index in range(4):
            feature_maps.append(self.get_submodule(f"layer{stage_index + 1}")(feature_maps[-1]))
        return feature_maps[1:]

    def _apply_stem(self, x: Tensor) -> Tensor:
        convolution, norm = self.conv1, self.bn1
        if (
            isinstance(x, Proxy)
            or not bn.can_fold_norm(norm, nn.BatchNorm2d)
            or bn.uses_batch_stats(norm)
            or not can_fold(convolution, nn.Conv2d, bias=None, padding_mode="zeros")
        ):
            return norm(convolution(x))
        scale, shift = bn.fold_running_stats(norm, bn.get_affine(norm, x))
        weight = convolution.weight
        scale, shift = scale.to(weight.dtype), shift.to(weight.dtype)
        return F.conv2d(
            x,
            weight * scale[:, None, None, None],
            shift,
            convolution.stride,
            convolution.padding,
            convolution.dilation,
            convolution.groups,
        )

    def forward(self, x: Tensor) -> Any:
        feature_maps = self.features(x)
        return feature_maps if self.fc is None else self.fc(feature_maps[-1].mean((2, 3)))

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Loads a file or a state dict, from axattn or from upstream.

        A model without a classifier ignores the classifier's entries. A checkpoint that does not
        match raises `ValueError` and leaves the model unchanged.
        """
        state_dict = read_state_dict(checkpoint, "net")
        load_atomically(
            self,
            {
                key: tensor
                for key, tensor in state_dict.items()
                if self.fc or not key.startswith("fc.")
            },
        )


class AxialBlock(nn.Module):
    """A bottleneck block that attends with `width` channels and returns `2 * width` channels."""

    def __init__(
        self,
        channels: int,
        width: int,
        stride: int,
        max_distance: int | None,
        span: int | None,
        **factory_kwargs: Any,
    ) -> None:
        super().__init__()
        self.stride = stride
        options = {"max_distance": max_distance, "span": span, **factory_kwargs}
        self.conv_down = nn.Conv2d(channels, width, 1, bias=False, **factory_kwargs)
        self.bn1 = nn.BatchNorm2d(width, **factory_kwargs)
        self.hight_block = AxialDeepLabAttention(width, axis=0, **options)  # upstream's spelling
        self.width_block = AxialDeepLabAttention(width, axis=1, stride=stride, **options)
        self.conv_up = nn.Conv2d(width, 2 * width, 1, bias=False, **factory_kwargs)
        self.bn2 = nn.BatchNorm2d(2 * width, **factory_kwargs)
        self.downsample: Any = None
        if stride > 1 or channels != 2 * width:
            convolution = nn.Conv2d(channels, 2 * width, 1, stride, bias=False, **factory_kwargs)
            self.downsample = nn.Sequential(
                convolution, nn.BatchNorm2d(2 * width, **factory_kwargs)
            )

    def __setstate__(self, state_dict: dict[str, Any]) -> None:
        super().__setstate__(state_dict)
        # In pickles of version 0.1.0, the shortcut's convolution has stride 1 in a strided block.
        if type(self.downsample) is nn.Sequential and len(self.downsample) == 2:
            convolution = self.downsample[0]
            if isinstance(convolution, nn.Conv2d) and convolution.stride == (1, 1):
                convolution.stride = self.stride, self.stride

    def forward(self, x: Tensor) -> Tensor:
        # The output of a called child is not modified in place, because a hook can hold it.
        if can_fold_pair(self.conv_down, self.bn1, x):
            y = convolve_and_normalize(x, self.conv_down.weight, self.bn1).relu_()
        else:
            y = self.bn1(self.conv_down(x)).relu()
        y = self.width_block(self.hight_block(y))
        is_inference = not (isinstance(y, Proxy) or torch.is_grad_enabled())
        y = F.relu(y, inplace=is_inference and can_fold(self.width_block, AxialDeepLabAttention))
        shortcut = self._compute_shortcut(x)
        if can_fold_pair(self.conv_up, self.bn2, y):
            return convolve_and_normalize(y, self.conv_up.weight, self.bn2).add_(shortcut).relu_()
        return (self.bn2(self.conv_up(y)) + shortcut).relu_()

    def _compute_shortcut(self, x: Tensor) -> Tensor:
        downsample = self.downsample
        if downsample is None:
            return x
        if can_fold(downsample, nn.Sequential) and len(downsample) == 2:
            convolution, norm = downsample
            if can_fold_pair(convolution, norm, x, self.stride):
                x = F.avg_pool2d(x, 1, self.stride) if self.stride > 1 else x  # subsamples
                return convolve_and_normalize(x, convolution.weight, norm)
        return downsample(x)


def axial_resnet26s(num_classes: int | None = 1000, **options: Any) -> AxialResNet:
    """Returns Axial-ResNet-26S. `options` are keyword arguments of `AxialResNet`."""
    return AxialResNet((1, 2, 4, 1), 0.5, num_classes, **options)


def axial_resnet50s(num_classes: int | None = 1000, **options: Any) -> AxialResNet:
    """Returns Axial-ResNet-50S. `options` are keyword arguments of `AxialResNet`."""
    return AxialResNet((3, 4, 6, 3), 0.5, num_classes, **options)


def axial_resnet50m(num_classes: int | None = 1000, **options: Any) -> AxialResNet:
    """Returns Axial-ResNet-50M. `options` are keyword arguments of `AxialResNet`."""
    return AxialResNet((3, 4, 6, 3), 0.75, num_classes, **options)


def axial_resnet50l(num_classes: int | None = 1000, **options: Any) -> AxialResNet:
    """Returns Axial-ResNet-50L. `options` are keyword arguments of `AxialResNet`."""
    return AxialResNet((3, 4, 6, 3), 1, num_classes, **options)
