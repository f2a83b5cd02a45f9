"""SegFormer: the Mix Transformer with an all-MLP decoder."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks
from ..modules.spatial_reduction import SpatialReductionAttention
from . import segformer_keys
from ._checkpoints import Checkpoint, load_atomically
from .mix_transformer import MixTransformer
from .segformer_config import matches_stages, parse_size, read_adjacent_size
from .segformer_decoder import Decoder
from .segformer_sizes import SIZES, SegFormerSize, resolve_size


class SegFormer(nn.Module):
    """A semantic segmentation model. It takes `(B, in_channels, H, W)` for any H and W.

    It returns logits at stride 4, and `model.backbone(x)` returns the feature maps of the four
    stages. All are channels-last in memory.

    Args:
        size: "b0" to "b5", or a `SegFormerSize`.
        drop_path: The stochastic depth rate of the last block. It rises linearly from 0.
        dropout: The dropout probability of the decoder's features, before the classifier.
    """

    def __init__(
        self,
        size: str | SegFormerSize = "b0",
        num_classes: int = 150,
        *,
        in_channels: int = 3,
        drop_path: float = 0.1,
        dropout: float = 0.1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        size, class_count = resolve_size(size), checks.check_int("num_classes", num_classes, 1)
        dropout = checks.check_float("dropout", dropout, 0, 1)
        self.backbone = MixTransformer(
            size, in_channels=in_channels, drop_path=drop_path, **factory_kwargs
        )
        self.decoder = Decoder(
            self.backbone.widths, size.decoder, class_count, dropout, **factory_kwargs
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.backbone(x))

    @classmethod
    def from_transformers(cls, model: Any) -> "SegFormer":
        """Converts a `SegformerForSemanticSegmentation`. It keeps the mode, device and dtype."""
        if not (hasattr(model, "segformer") and hasattr(model, "decode_head")):
            type_name = type(model).__name__
            raise TypeError(
                f"model must be a SegformerForSemanticSegmentation, but is a {type_name}"
            )
        config = model.config
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
            checks.check_choice(f"model.config.{name}", getattr(config, name), (0,))
        converted = cls(
            parse_size(config.to_dict(), "model.config"),
            model.decode_head.classifier.out_channels,
            in_channels=config.num_channels,
            drop_path=config.drop_path_rate,
            dropout=config.classifier_dropout_prob,
            device=model.device,
            dtype=model.dtype,
        )
        converted.load_checkpoint(model.state_dict())
        return converted.train(model.training)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        num_classes: int | None = None,
        *,
        heads: Sequence[int] | None = None,
        **options: Any,
    ) -> "SegFormer":
        """Builds a model with the architecture of `checkpoint`, and loads its weights.

        The size comes from transformers' `config.json` beside the file, or else is the one among
        B0 to B5 that has the checkpoint's shapes.

        Args:
            num_classes: The class count of the new model. A classifier of another size, or a
                missing decoder, is initialized randomly.
            heads: The head count of each stage, which the weights do not determine. Without it or
                a `config.json`, the published counts are assumed, with a warning.
            options: Keyword arguments of the constructor.
        """
        state_dict = segformer_keys.read_checkpoint(checkpoint)
        configured_size = read_adjacent_size(checkpoint, state_dict)
        size = configured_size or _find_size(state_dict)
        if heads is not None:
            size = _replace_head_counts(size, heads)
        class_count = len(state_dict.get("decoder.classifier.bias", ()))
        if num_classes is None and not class_count:
            raise ValueError("num_classes must be given, because checkpoint has no classifier")
        options["in_channels"] = state_dict["backbone.stages.0.embed.weight"].shape[1]
        model = cls(size, class_count if num_classes is None else num_classes, **options)
        if class_count and num_classes not in (None, class_count):
            state_dict |= model.decoder.classifier.state_dict(prefix="decoder.classifier.")
        model._load_converted_state_dict(state_dict)
        if heads is None and configured_size is None:
            warnings.warn(
                "checkpoint does not record its head counts, so the published "
                f"heads={tuple(stage.heads for stage in size.stages)} are assumed. Pass heads=, "
                "or keep transformers' config.json beside the file",
                stacklevel=2,
            )
        return model

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Loads a file or a state dict from axattn, transformers or the original release.

        A checkpoint without a decoder loads only the backbone. One that does not match raises
        `ValueError` and leaves the model unchanged.
        """
        state_dict = segformer_keys.read_checkpoint(checkpoint)
        if (size := read_adjacent_size(checkpoint, state_dict)) is not None:
            expected = [stage.heads for stage in size.stages for _ in range(stage.depth)]
            actual = [
                module.heads
                for module in self.modules()
                if isinstance(module, SpatialReductionAttention)
            ]
            if actual != expected:
                raise ValueError(
                    "checkpoint does not match the model. Its config.json has the per-block head "
                    f"counts {expected}, but the model has {actual}; use from_checkpoint"
                )
        self._load_converted_state_dict(state_dict)

    def _load_converted_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        if not any(key.startswith("decoder.") for key in state_dict):
            state_dict |= self.decoder.state_dict(prefix="decoder.")
        load_atomically(self, state_dict)


def _replace_head_counts(size: SegFormerSize, heads: Sequence[int]) -> SegFormerSize:
    head_counts = checks.check_per_axis(
        "heads", checks.check_sequence("heads", heads), len(size.stages), minimum=1
    )
    stages = [
        stage._replace(heads=count) for stage, count in zip(size.stages, head_counts, strict=True)
    ]
    if any(stage.width % stage.heads for stage in stages):
        widths = tuple(stage.width for stage in stages)
        raise ValueError(f"heads must divide the stages' widths, {widths}, but is {head_counts}")
    return size._replace(stages=tuple(stages))


def _find_size(state_dict: Mapping[str, Tensor]) -> SegFormerSize:
    for size in SIZES.values():
        if matches_stages(state_dict, size.stages):
            return size._replace(
                decoder=len(state_dict.get("decoder.norm.bias", ())) or size.decoder
            )
    raise ValueError(
        "the stage depths and channel counts of checkpoint match none of B0 to B5; build the model "
        "from a SegFormerSize, and call load_checkpoint"
    )
