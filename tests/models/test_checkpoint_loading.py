"""A checkpoint loads completely or not at all, and no setting is guessed silently."""

import copy
import json
import math
import pickle

import pytest
import torch
from torch.nn.utils import prune
from transformers import SegformerConfig, SegformerForSemanticSegmentation

from axattn import AxialAttention, AxialAttention2d
from axattn.models import SegFormer, segformer_sizes
from axattn.models.axial_resnet import AxialBlock
from tests.support.layers import TINY_SEGFORMER_SIZE
from tests.support.parity import randomize_parameters

EPS_KEY = "backbone.stages.1._extra_state"
HEADS = 2, 4
pytestmark = pytest.mark.filterwarnings("error:checkpoint does not record")


@pytest.fixture
def source(monkeypatch, tmp_path):
    """A saved transformers model with the shapes of a published size, but other head counts."""
    monkeypatch.setitem(segformer_sizes.SIZES, "b0", TINY_SEGFORMER_SIZE)
    config = SegformerConfig(
        num_encoder_blocks=2,
        hidden_sizes=[4, 8],
        depths=[1, 1],
        num_attention_heads=list(HEADS),
        sr_ratios=[2, 1],
        patch_sizes=[7, 3],
        strides=[4, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
    )
    model = randomize_parameters(SegformerForSemanticSegmentation(config)).eval()
    model.save_pretrained(tmp_path)
    return model


def assert_same_logits(model, source):
    x = torch.randn(1, 3, 20, 28, dtype=torch.float64)
    torch.testing.assert_close(model.eval()(x), source(x).logits)


def update_config(directory, **entries):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def get_eps_values(model):
    return [module.eps for module in model.modules() if isinstance(module, torch.nn.LayerNorm)]


@pytest.mark.parametrize(
    "value", [None, "1e-6", torch.ones(2), torch.tensor(math.nan), torch.tensor(-1.0), "missing"]
)
def test_invalid_extra_state_changes_nothing(value):
    model = SegFormer(TINY_SEGFORMER_SIZE, 3)
    state = SegFormer(TINY_SEGFORMER_SIZE, 3).state_dict() | {EPS_KEY: value}
    if isinstance(value, str) and value == "missing":
        del state[EPS_KEY]
    model.backbone.stages[0].blocks[0].norm1.eps = 1e-3
    expected_state, expected_eps = copy.deepcopy(model.state_dict()), get_eps_values(model)
    with pytest.raises(ValueError, match=r"(?s)does not match.*_extra_state"):
        model.load_checkpoint(state)
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
    assert get_eps_values(model) == expected_eps


def test_file_without_state_dict_raises(tmp_path):
    torch.save([torch.zeros(1)], tmp_path / "list.pt")
    with pytest.raises(ValueError, match="must hold a state dict, but holds a list"):
        SegFormer(TINY_SEGFORMER_SIZE, 3).load_checkpoint(tmp_path / "list.pt")


def test_head_counts_come_from_adjacent_config(source, tmp_path):
    model = SegFormer.from_checkpoint(tmp_path / "model.safetensors", dtype=torch.float64)
    assert_same_logits(model, source)


def test_heads_argument_takes_precedence(source, tmp_path):
    update_config(tmp_path, num_attention_heads=[1, 1])
    for checkpoint in (source.state_dict(), tmp_path / "model.safetensors"):
        model = SegFormer.from_checkpoint(checkpoint, heads=HEADS, dtype=torch.float64)
        assert_same_logits(model, source)
    with pytest.raises(ValueError, match=r"heads must divide the stages' widths, \(4, 8\)"):
        SegFormer.from_checkpoint(source.state_dict(), heads=(3, 4))


@pytest.mark.parametrize("entries", [None, {"model_type": "vit"}, {"depths": [2, 2]}])
def test_assumed_head_counts_warn(source, tmp_path, entries):
    checkpoint = source.state_dict() if entries is None else tmp_path / "model.safetensors"
    update_config(tmp_path, **entries or {})
    with pytest.warns(UserWarning, match=r"heads=\(1, 2\) are assumed"):
        SegFormer.from_checkpoint(checkpoint)


def test_load_checkpoint_rejects_other_head_counts(source, tmp_path):
    model = SegFormer(TINY_SEGFORMER_SIZE, 2)
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"head counts \[2, 4\], but the model has \[1, 2\]"):
        model.load_checkpoint(tmp_path / "model.safetensors")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_unusable_config_raises(source, tmp_path):
    update_config(tmp_path, hidden_act="relu")
    with pytest.raises(ValueError, match=r"config\.json: config\.hidden_act must be one of"):
        SegFormer.from_checkpoint(tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        SegFormer.from_checkpoint(tmp_path / "model.safetensors")


def test_pruned_bias_table_loads():
    source, target = (AxialAttention(6, 3, position="bias") for _ in range(2))
    for layer in (source, target):
        prune.random_unstructured(layer, "table", 0.5)
    target.load_state_dict(source.state_dict())
    x = torch.randn(1, 6, 5)
    assert torch.equal(target(x), source(x))


def test_pickles_with_attributes_of_version_0_1_0_load():
    block, layer = AxialBlock(16, 16, 2, 3, None).eval(), AxialAttention2d(16, 2, channel_dim=-1)
    x = torch.randn(1, 16, 5, 16)
    expected = block(x), layer(x)
    block.downsample[0].stride = 1, 1
    del layer.channel_dim
    stored = pickle.dumps((block, layer), protocol=2)
    assert b"torch.nn.modules.linear\nLinear" in stored
    stored = stored.replace(
        b"torch.nn.modules.linear\nLinear", b"axattn.modules._features\nProjection"
    )
    torch.testing.assert_close([module(x) for module in pickle.loads(stored)], expected)
