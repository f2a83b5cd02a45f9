"""A small U-Net whose two coarsest levels are axial attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from axattn import AxialDeepLabAttention


def make_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class AxialBlock(nn.Module):
    """A residual block that attends along the columns and then along the rows."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.columns = AxialDeepLabAttention(channels, heads=4, axis=0, max_distance=16)
        self.rows = AxialDeepLabAttention(channels, heads=4, axis=1, max_distance=16)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.rows(self.columns(x)))


class AxialUNet(nn.Module):
    """Takes `(B, 3, H, W)` images from 0 to 255, and returns `(B, class_count, H, W)` logits."""

    def __init__(self, class_count: int, channels: int = 16) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            [
                nn.Sequential(make_conv_block(3, channels, 2), make_conv_block(channels, channels)),
                nn.Sequential(make_conv_block(channels, 2 * channels, 2), AxialBlock(2 * channels)),
                nn.Sequential(
                    make_conv_block(2 * channels, 4 * channels, 2), AxialBlock(4 * channels)
                ),
            ]
        )
        self.up = nn.ModuleList(
            [make_conv_block(6 * channels, 2 * channels), make_conv_block(3 * channels, channels)]
        )
        self.classifier = nn.Conv2d(channels, class_count, 1)

    def forward(self, image: Tensor) -> Tensor:
        feature_maps = [
            image.to(self.classifier.weight, memory_format=torch.channels_last) / 64 - 2
        ]
        for level in self.down:
            feature_maps.append(level(feature_maps[-1]))
        y = feature_maps.pop()
        for level in self.up:
            skip = feature_maps.pop()
            y = level(torch.cat([F.interpolate(y, skip.shape[2:], mode="bilinear"), skip], 1))
        return F.interpolate(self.classifier(y), image.shape[2:], mode="bilinear")
