"""Runs axattn's modules with a baseline as their attention function, and the same projections."""

from collections.abc import Iterator
from contextlib import contextmanager

from axattn.modules import axial, position_bias, spatial_reduction

from .baselines import Attention
from .shapes import Group

_ATTENTION_GLOBALS = {
    "relative": (axial, "axial_attention"),
    "plain": (axial, "axial_attention"),
    "position": (position_bias, "bias_attention"),
    "reduced": (spatial_reduction, "sr_attention"),
}


@contextmanager
def substitute_attention(group: Group, attention: Attention) -> Iterator[None]:
    """Makes the modules of `group` call `attention`. Enter it outside any compiled region."""
    python_module, name = _ATTENTION_GLOBALS[group]
    original = getattr(python_module, name)
    setattr(python_module, name, attention)
    try:
        yield
    finally:
        setattr(python_module, name, original)
