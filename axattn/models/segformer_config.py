"""Reads SegFormer's architecture from a transformers configuration.

Head counts and strides change the result but no parameter's shape, so weights cannot supply them.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from .._core import checks
from ._checkpoints import Checkpoint
from .segformer_sizes import SegFormerSize, Stage

# In the order of the fields of `Stage`.
_STAGE_KEYS = (
    "hidden_sizes",
    "depths",
    "num_attention_heads",
    "sr_ratios",
    "patch_sizes",
    "strides",
    "mlp_ratios",
)


def parse_size(config: Mapping[str, Any], name: str) -> SegFormerSize:
    """Returns the size that a `SegformerConfig` dictionary describes. Errors call it `name`."""
    missing = [
        key for key in (*_STAGE_KEYS, "decoder_hidden_size", "hidden_act") if key not in config
    ]
    if missing:
        raise ValueError(f"{name} lacks the entries {missing}")
    checks.check_choice(f"{name}.hidden_act", config["hidden_act"], ("gelu",))
    stages = tuple(map(Stage, *(config[key] for key in _STAGE_KEYS)))
    return SegFormerSize(stages, config["decoder_hidden_size"])


def read_adjacent_size(
    checkpoint: Checkpoint, state_dict: Mapping[str, Tensor]
) -> SegFormerSize | None:
    """Returns the size in the `config.json` beside a checkpoint file.

    Returns None without such a file, or if it describes another model than `state_dict`.
    """
    if isinstance(checkpoint, Mapping):
        return None
    path = Path(checkpoint).with_name("config.json")
    if not path.is_file():
        return None
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict) or config.get("model_type") != "segformer":
        return None
    size = parse_size(config, f"{path}: config")
    return size if matches_stages(state_dict, size.stages) else None


def matches_stages(state_dict: Mapping[str, Tensor], stages: Sequence[Stage]) -> bool:
    """Returns whether `state_dict` has the depths and channel counts of `stages`."""
    expected = {
        f"backbone.stages.{stage_index}.blocks.{block_index}.norm1.bias": stage.width
        for stage_index, stage in enumerate(stages)
        for block_index in range(stage.depth)
    }
    return expected == {
        key: len(tensor) for key, tensor in state_dict.items() if key.endswith(".norm1.bias")
    }
