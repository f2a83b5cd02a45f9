"""Converts the checkpoint keys of transformers and of the original release to axattn's keys."""

import re

import torch
from torch import Tensor

from ..modules.spatial_reduction import convert_transformers_keys
from ._checkpoints import Checkpoint, read_state_dict

# The substitutions apply in order. <n> marks a 1-based stage index, which is then decremented.
_RENAMES = (
    # The original release.
    (r"^(backbone\.)?patch_embed(\d+)\.proj", r"backbone.stages.<\2>.embed"),
    (r"^(backbone\.)?patch_embed(\d+)\.norm", r"backbone.stages.<\2>.embed_norm"),
    (r"^(backbone\.)?block(\d+)", r"backbone.stages.<\2>.blocks"),
    (r"^(backbone\.)?norm(\d+)", r"backbone.stages.<\2>.norm"),
    (r"^decode_head\.linear_c(\d+)\.proj", r"decoder.projections.<\1>"),
    (r"^decode_head\.linear_fuse\.bn", "decoder.norm"),
    (r"^decode_head\.linear_pred", "decoder.classifier"),
    # The checkpoint files of transformers.
    (r"^(segformer\.)?encoder\.patch_embeddings\.(\d+)", r"stages.\2.patch_embeddings"),
    (r"^(segformer\.)?encoder\.block\.(\d+)", r"stages.\2.blocks"),
    (r"^(segformer\.)?encoder\.layer_norm\.(\d+)", r"stages.\2.layer_norm"),
    (r"\.layer_norm_([12])\.", r".norm\1."),
    (r"\.mlp\.dense([12])", r".mlp.fc\1"),
    # The attribute names of transformers' classes.
    (r"^(segformer\.)?stages", "backbone.stages"),
    (r"\.patch_embeddings\.proj", ".embed"),
    (r"\.patch_embeddings\.layer_norm", ".embed_norm"),
    (r"(stages\.\d+)\.layer_norm", r"\1.norm"),
    (r"\.layernorm_before", ".norm1"),
    (r"\.layernorm_after", ".norm2"),
    (r"\.attention\.", ".attn."),
    (r"^decode_head\.linear_(c|projections)\.(\d+)\.proj", r"decoder.projections.\2"),
    (r"^decode_head\.batch_norm", "decoder.norm"),
    (r"^decode_head\.classifier", "decoder.classifier"),
    # The original release and transformers.
    (r"^decode_head\.linear_fuse(\.conv)?", "decoder.fuse"),
    (r"\.dwconv\.dwconv", ".dwconv"),
)
# `head` and `classifier` are image-classification heads.
_UNUSED_KEY_PATTERN = r"decode_head\.conv_seg\.|head\.|classifier\."
_LAYER_NORM_EPS = {"original": 1e-6, "transformers": 1e-5}


def read_checkpoint(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Returns the state dict of `checkpoint` with axattn's keys. Those keys pass unchanged."""
    source = read_state_dict(checkpoint, "state_dict")
    state_dict = {
        _rename_key(key): tensor
        for key, tensor in source.items()
        if not re.match(_UNUSED_KEY_PATTERN, key)
    }
    for prefix in {match[0] for key in state_dict if (match := re.match(r".*\.attn\.", key))}:
        convert_transformers_keys(state_dict, prefix)
    eps = _LAYER_NORM_EPS[
        "original" if any("patch_embed1." in key for key in source) else "transformers"
    ]
    # Only foreign keys imply an eps. With axattn's keys, a missing `_extra_state` is an error.
    for key in [key for key in state_dict if key.endswith(".embed.bias") and key not in source]:
        stage_prefix = key.removesuffix("embed.bias")
        state_dict.setdefault(f"{stage_prefix}_extra_state", torch.tensor(eps, dtype=torch.float64))
    return state_dict


def _rename_key(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return re.sub(r"<(\d+)>", lambda match: str(int(match[1]) - 1), key)
