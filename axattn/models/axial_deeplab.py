"""Axial-DeepLab: an Axial-ResNet with Panoptic-DeepLab's two decoders and three heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._core import checks
from .axial_resnet import AxialResNet, axial_resnet50s
from .panoptic import PanopticOutput


class AxialDeepLab(nn.Module):
    """A panoptic segmentation model. It takes `(B, 3, H, W)` for any H and W.

    It returns a `PanopticOutput` at the input resolution. `panoptic_loss` is its training loss, and
    `panoptic_map` converts its output to segments.

    Args:
        num_classes: The number of thing and stuff classes together.
        backbone: An `AxialResNet` built with `num_classes=None`. The default is Axial-ResNet-50S
            with `output_stride=16` and `span=65`.
        width: The channel count of the semantic decoder. The instance decoder has half as many.
    """

    def __init__(
        self,
        num_classes: int,
        backbone: AxialResNet | None = None,
        *,
        width: int = 256,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        class_count = checks.check_int("num_classes", num_classes, 1)
        width = checks.check_int("width", width, 16)
        if backbone is None:
            backbone = axial_resnet50s(None, output_stride=16, span=65, **factory_kwargs)
        if not isinstance(backbone, AxialResNet) or backbone.fc is not None:
            is_resnet = isinstance(backbone, AxialResNet)
            actual = "has a classifier" if is_resnet else f"is a {type(backbone).__name__}"
            raise ValueError(f"backbone must be an AxialResNet with num_classes=None, but {actual}")
        self.backbone = backbone
        self.semantic_decoder = _Decoder(backbone.widths, width, **factory_kwargs)
        self.instance_decoder = _Decoder(backbone.widths, width // 2, **factory_kwargs)
        self.semantic_head = _make_head(width, width, class_count, **factory_kwargs)
        self.centre_head = _make_head(width // 2, 32, 1, **factory_kwargs)
        self.offset_head = _make_head(width // 2, 32, 2, **factory_kwargs)

    def forward(self, x: Tensor) -> PanopticOutput:
        feature_maps = self.backbone(x)
        semantic = self.semantic_decoder(feature_maps)
        instance = self.instance_decoder(feature_maps)
        predictions = (
            self.semantic_head(semantic),
            self.centre_head(instance),
            self.offset_head(instance),
        )
        logits, centers, offsets = (_resize_like(y, x) for y in predictions)
        return PanopticOutput(logits, centers[:, 0], 4 * offsets)  # the heads have stride 4


class _Decoder(nn.Module):
    """Upsamples the last stage to stride 4, with skip connections from the second and first stage.

    `top` is the input projection, `skips` holds the skip projections, and `fuses` holds the fusion
    convolutions. These names are state-dict keys.
    """

    def __init__(
        self, stage_channels: Sequence[int], out_channels: int, **factory_kwargs: Any
    ) -> None:
        super().__init__()
        skip_shapes = (stage_channels[1], out_channels // 4), (stage_channels[0], out_channels // 8)
        self.top = _make_convolution(stage_channels[-1], out_channels, **factory_kwargs)
        self.skips = nn.ModuleList(
            _make_convolution(*shape, **factory_kwargs) for shape in skip_shapes
        )
        self.fuses = nn.ModuleList(
            _make_separable_convolution(
                out_channels + skip_channels, out_channels, **factory_kwargs
            )
            for _, skip_channels in skip_shapes
        )

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        y = self.top(feature_maps[-1])
        for x, skip_projection, fusion_conv in zip(
            feature_maps[1::-1], self.skips, self.fuses, strict=True
        ):
            y = fusion_conv(torch.cat([_resize_like(y, x), skip_projection(x)], 1))
        return y


def _resize_like(y: Tensor, reference: Tensor) -> Tensor:
    return F.interpolate(y, reference.shape[2:], mode="bilinear")


def _make_convolution(
    in_channels: int, out_channels: int, kernel_size: int = 1, **factory_kwargs: Any
) -> nn.Module:
    """Returns a convolution, a BatchNorm and a ReLU. With `kernel_size > 1`, it is depthwise."""
    groups = in_channels if kernel_size > 1 else 1
    layer = nn.Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        padding=kernel_size // 2,
        groups=groups,
        bias=False,
        **factory_kwargs,
    )
    return nn.Sequential(
        layer, nn.BatchNorm2d(out_channels, **factory_kwargs), nn.ReLU(inplace=True)
    )


def _make_separable_convolution(
    in_channels: int, out_channels: int, **factory_kwargs: Any
) -> nn.Module:
    return nn.Sequential(
        _make_convolution(in_channels, in_channels, 5, **factory_kwargs),
        _make_convolution(in_channels, out_channels, **factory_kwargs),
    )


def _make_head(
    in_channels: int, hidden_channels: int, out_channels: int, **factory_kwargs: Any
) -> nn.Module:
    return nn.Sequential(
        _make_separable_convolution(in_channels, hidden_channels, **factory_kwargs),
        nn.Conv2d(hidden_channels, out_channels, 1, **factory_kwargs),
    )
