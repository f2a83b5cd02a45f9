"""The table of supported layers. They are recognized by attributes, so copied code matches too."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from . import forwards, sample_inputs


class Adapter(NamedTuple):
    name: str  # Stored pickles contain it, so it must not change.
    attributes: str  # the attribute paths that identify the layer, separated by spaces
    # Takes the layer and its leading arguments, and returns the result or a fallback reason.
    forward: Callable[..., Any]
    make_sample_inputs: Callable[[Any, int], list[sample_inputs.Inputs]]
    # The attribute with the attention dropout, which `forward` receives as `dropout_p`.
    dropout_name: str | None = None


_TABLE = (
    Adapter(
        name="Axial-DeepLab",
        attributes="qkv_transform bn_similarity width",
        forward=forwards.run_deeplab,
        make_sample_inputs=sample_inputs.make_deeplab_inputs,
    ),
    Adapter(
        name="CCNet",
        attributes="query_conv key_conv value_conv gamma",
        forward=forwards.run_criss_cross,
        make_sample_inputs=sample_inputs.make_criss_cross_inputs,
    ),
    Adapter(
        name="axial-attention",
        attributes="permutation fn.to_q fn.to_kv",
        forward=forwards.run_axial_attention,
        make_sample_inputs=sample_inputs.make_axial_attention_inputs,
    ),
    Adapter(
        name="PVT",
        attributes="q kv proj num_heads",
        forward=forwards.run_pvt,
        make_sample_inputs=sample_inputs.make_pvt_inputs,
        dropout_name="attn_drop",
    ),
    Adapter(
        name="transformers' SegFormer",
        attributes="q_proj sequence_reduction_ratio",
        forward=forwards.run_segformer,
        make_sample_inputs=sample_inputs.make_segformer_inputs,
        dropout_name="attention_dropout",
    ),
    Adapter(
        name="transformers' PVTv2",
        attributes="query linear_attention spatial_reduction_ratio",
        forward=forwards.run_pvt_v2,
        make_sample_inputs=sample_inputs.make_pvt_v2_inputs,
        dropout_name="attn_drop",
    ),
    Adapter(
        name="transformers' Swin",
        attributes="q_proj relative_position_bias.window_area",
        forward=forwards.run_transformers_swin,
        make_sample_inputs=sample_inputs.make_transformers_swin_inputs,
        dropout_name="attention_dropout",
    ),
    Adapter(
        name="timm's Swin",
        attributes="qkv window_area _get_rel_pos_bias",
        forward=forwards.run_timm_swin,
        make_sample_inputs=sample_inputs.make_timm_swin_inputs,
        dropout_name="attn_drop",
    ),
    Adapter(
        name="torchvision's Swin",
        attributes="qkv shift_size get_relative_position_bias",
        forward=forwards.run_torchvision_swin,
        make_sample_inputs=sample_inputs.make_torchvision_swin_inputs,
        dropout_name="attention_dropout",
    ),
    Adapter(
        name="timm's BEiT",
        attributes="qkv q_bias relative_position_bias_table",
        forward=forwards.run_beit,
        make_sample_inputs=sample_inputs.make_beit_inputs,
        dropout_name="attn_drop",
    ),
    Adapter(
        name="timm's BoTNet",
        attributes="qkv pos_embed.height_rel scale_pos_embed",
        forward=forwards.run_botnet,
        make_sample_inputs=sample_inputs.make_botnet_inputs,
    ),
    Adapter(
        name="transformers' SAM",
        attributes="qkv rel_pos_h get_decomposed_rel_pos",
        forward=forwards.run_transformers_sam,
        make_sample_inputs=sample_inputs.make_sam_inputs,
    ),
    Adapter(
        name="timm's SAM",
        attributes="qkv rel_pos_h q_norm",
        forward=forwards.run_timm_sam,
        make_sample_inputs=sample_inputs.make_sam_inputs,
        dropout_name="attn_drop",
    ),
    Adapter(
        name="Twins' local attention",
        attributes="qkv ws proj_drop",
        forward=forwards.run_twins_local,
        make_sample_inputs=sample_inputs.make_twins_local_inputs,
        dropout_name="attn_drop",
    ),
    Adapter(
        name="ESMFold's triangle attention",
        attributes="starting linear mha.linear_q",
        forward=forwards.run_triangle_attention,
        make_sample_inputs=sample_inputs.make_triangle_attention_inputs,
    ),
    Adapter(
        name="ViT",
        attributes="qkv proj num_heads attn_drop proj_drop",
        forward=forwards.run_vit,
        make_sample_inputs=sample_inputs.make_vit_inputs,
        dropout_name="attn_drop",
    ),
)
ADAPTERS = {adapter.name: adapter for adapter in _TABLE}


def find_adapter(layer: nn.Module) -> Adapter | None:
    """Returns the first adapter whose attributes `layer` has."""
    for adapter in _TABLE:
        try:
            attrgetter(*adapter.attributes.split())(layer)
        except AttributeError:
            continue
        return adapter
    return None
