"""Switches other libraries' attention layers to axattn's kernels, in place."""

import re
from collections import Counter
from typing import NamedTuple

from torch import nn

from . import swap
from .adapters import find_adapter


class Skipped(NamedTuple):
    name: str
    reason: str


class Report(NamedTuple):
    """The result of `fuse`. Layer names are those of `model.named_modules()`."""

    fused: list[str]
    skipped: list[Skipped]

    def __repr__(self) -> str:
        """Returns a line for each group of layers whose names differ only in their indices."""
        rows = [("fused", name, "") for name in self.fused]
        rows += [("skipped", name, f": {reason}") for name, reason in self.skipped]
        counts = Counter(
            (status, re.sub(r"\d+", "*", name), detail) for status, name, detail in rows
        )
        lines = [
            f"  {status} {count} of {pattern or 'the model'}{detail}"
            for (status, pattern, detail), count in counts.items()
        ]
        return "\n".join(
            [f"axattn fused {len(self.fused)} layers and skipped {len(self.skipped)}", *lines]
        )


def fuse(model: nn.Module) -> Report:
    """Switches the supported attention layers of `model` to axattn's kernels, in place.

    Parameters and state-dict keys are unchanged. Each layer is first verified on a copy, and is
    skipped if the fused results do not match the original ones. A call that the kernels do not
    support, or would not speed up, falls back to the original forward. So does every call of a
    layer whose attributes or submodules have changed, until `fuse` is called again.
    `record_calls` gives the reason for each such call.
    """
    _check_model(model)
    report, visited = Report([], []), set[nn.Module]()
    for name, layer in model.named_modules():
        adapter = find_adapter(layer)
        if layer in visited or type(layer).__module__.startswith("axattn.modules"):
            visited.update(layer.modules())
        elif adapter is not None:
            visited.update(layer.modules())
            if reason := swap.verify_and_install(layer, adapter):
                report.skipped.append(Skipped(name, reason))
            else:
                report.fused.append(name)
        elif _is_unknown_attention(layer):
            swap.uninstall(layer)
            report.skipped.append(Skipped(name, f"there is no adapter for {type(layer).__name__}"))
    return report


def unfuse(model: nn.Module) -> None:
    """Restores the original class of every fused layer in `model`."""
    _check_model(model)
    for layer in model.modules():
        swap.uninstall(layer)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _is_unknown_attention(layer: nn.Module) -> bool:
    """Returns whether `layer` is named like attention, and contains no other candidate."""

    def has_attention_name(module: nn.Module) -> bool:
        return bool(re.search("Attention|Attn", type(module).__name__))

    descendants = list(layer.modules())[1:]
    return has_attention_name(layer) and not any(
        has_attention_name(module) or find_adapter(module) for module in descendants
    )
