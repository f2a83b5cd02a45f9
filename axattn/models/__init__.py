"""Complete networks that are built from axattn's layers."""

from .axial_deeplab import AxialDeepLab
from .axial_resnet import (
    AxialResNet,
    axial_resnet26s,
    axial_resnet50l,
    axial_resnet50m,
    axial_resnet50s,
)
from .mix_transformer import MixTransformer
from .panoptic import PanopticOutput, panoptic_loss, panoptic_map
from .segformer import SegFormer
from .segformer_sizes import SegFormerSize, Stage

__all__ = [
    "AxialDeepLab",
    "AxialResNet",
    "MixTransformer",
    "PanopticOutput",
    "SegFormer",
    "SegFormerSize",
    "Stage",
    "axial_resnet26s",
    "axial_resnet50l",
    "axial_resnet50m",
    "axial_resnet50s",
    "panoptic_loss",
    "panoptic_map",
]
