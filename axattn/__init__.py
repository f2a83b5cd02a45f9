"""Fused attention for images, volumes and other grids."""

from . import models
from ._core.call_log import record_calls
from .backends import use_backend
from .functional import axial_attention, bias_attention, criss_cross_attention, sr_attention
from .fusing import fuse, unfuse
from .maps import attention_maps, plot_attention
from .modules.axial import AxialAttention, AxialAttention2d, AxialAttention3d
from .modules.criss_cross import CrissCrossAttention
from .modules.deeplab import AxialDeepLabAttention
from .modules.position_bias import PositionBiasAttention2d
from .modules.spatial_reduction import SpatialReductionAttention

__version__ = "0.1.0"
__all__ = [
    "AxialAttention",
    "AxialAttention2d",
    "AxialAttention3d",
    "AxialDeepLabAttention",
    "CrissCrossAttention",
    "PositionBiasAttention2d",
    "SpatialReductionAttention",
    "attention_maps",
    "axial_attention",
    "bias_attention",
    "criss_cross_attention",
    "fuse",
    "models",
    "plot_attention",
    "record_calls",
    "sr_attention",
    "unfuse",
    "use_backend",
]
