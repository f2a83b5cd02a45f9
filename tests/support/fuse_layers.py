"""Single attention layers for the tests of fuse."""

import copy
from types import SimpleNamespace

import torch
from timm.layers.bottleneck_attn import BottleneckAttn
from timm.models import vision_transformer_sam
from timm.models.swin_transformer import WindowAttention
from torch import nn
from torchvision.models.swin_transformer import ShiftedWindowAttention

from axattn import fuse
from benchmarks.models.research import DeepLabAttention
from tests.support.parity import randomize_parameters


class Attention(nn.Module):
    """A user's copy of ViT's layer, which applies `edit` to the scores."""

    gain = 1.0

    def __init__(self, edit=None):
        super().__init__()
        self.num_heads, self.scale, self.temperature, self.edit = 2, 0.5, 1.0, edit
        self.qkv, self.proj = nn.Linear(8, 24), nn.Linear(8, 8)
        self.attn_drop, self.proj_drop = nn.Dropout(0.0), nn.Dropout(0.0)
        self.config, self.history, self.call_count = SimpleNamespace(gain=1.0), [], 0
        self.register_buffer("head_mask", torch.ones(2, 1, 1))
        self.register_parameter("score_bias", None)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * self.get_scale()
        if self.score_bias is not None:
            scores = scores + self.score_bias
        if self.edit is not None:
            scores = self.edit(self, scores)
        return self.proj((self.attn_drop(scores.softmax(-1)) @ v).transpose(1, 2).flatten(2))

    def get_scale(self):
        gain = self.gain * self.config.gain * getattr(self, "optional_gain", 1.0)
        return gain * self.scale / self.temperature


def make_sam():
    layer = vision_transformer_sam.Attention(8, 2, use_rel_pos=True, input_size=(3, 4))
    layer.fused_attn = False
    return layer


LAYERS = {
    "copy": (Attention, (2, 6, 8)),
    "SAM": (make_sam, (1, 3, 4, 8)),
    "timm": (lambda: WindowAttention(8, 2, window_size=(2, 3)), (2, 6, 8)),
    "torchvision": (lambda: ShiftedWindowAttention(8, [2, 3], [1, 1], 2), (1, 5, 7, 8)),
    "BoTNet": (lambda: BottleneckAttn(3, 8, (2, 3), 1, 2, 4), (1, 3, 2, 3)),
    "DeepLab": (lambda: DeepLabAttention(4, 4, 1, 5, 1, False).eval(), (2, 4, 5, 3)),
}


def build_pair(name):
    """Returns a layer, a fused copy of it and an input."""
    make_layer, shape = LAYERS[name]
    original = randomize_parameters(make_layer())
    fused = copy.deepcopy(original)
    assert fuse(fused).fused == [""]
    return original, fused, torch.randn(shape, dtype=torch.float64, requires_grad=True)
