"""SegFormer, compared with transformers' model, and the checkpoint formats that it reads."""

import re
from unittest import mock

import pytest
import torch
from transformers import SegformerConfig, SegformerForSemanticSegmentation

from axattn.models import SegFormer, segformer_decoder, segformer_keys
from tests.support.backends import CPU
from tests.support.parity import compute_gradients, randomize_parameters

TINY_CONFIG = dict(hidden_sizes=(4, 8, 10, 16), depths=(1, 2, 1, 1), decoder_hidden_size=6)
HEADS = 1, 2, 5, 8


def make_upstream_model(**options):
    config = SegformerConfig(
        num_labels=5, drop_path_rate=0.0, classifier_dropout_prob=0.0, **options
    )
    model = SegformerForSemanticSegmentation(config)
    model.decode_head.batch_norm.running_mean.normal_()
    return model


@pytest.fixture(scope="module")
def b0():
    torch.manual_seed(0)
    return randomize_parameters(make_upstream_model(), std=0.1).eval()


def make_image(*size):
    return torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("is_training", [False, True])
def test_logits_gradients_and_statistics_match_transformers(is_training):
    upstream = randomize_parameters(make_upstream_model(**TINY_CONFIG)).train(is_training)
    model, x = SegFormer.from_transformers(upstream), make_image(45, 71)
    expected = upstream(x, output_hidden_states=True)
    grad_y = torch.randn_like(expected.logits)
    with CPU():
        y = model(x)
        actual = compute_gradients(model, y, grad_y, x)
        torch.testing.assert_close(model.backbone(x), [*expected.hidden_states])
    torch.testing.assert_close(y, expected.logits)
    renamed = segformer_keys.read_checkpoint(
        compute_gradients(upstream, expected.logits, grad_y, x)
    )
    torch.testing.assert_close(actual, {name: renamed[name] for name in actual})
    torch.testing.assert_close(
        model.state_dict(), segformer_keys.read_checkpoint(upstream.state_dict())
    )


@pytest.mark.parametrize("size", [(1, 1), (5, 40), (64, 32), (45, 71)])
def test_inference_in_strips_matches_at_any_size(monkeypatch, size):
    monkeypatch.setattr(segformer_decoder, "_STRIP_BYTES", 2000)
    model = SegFormer.from_transformers(
        randomize_parameters(make_upstream_model(**TINY_CONFIG))
    ).eval()
    x = make_image(*size)
    expected = model(x)
    assert expected.shape == (2, 5, *(-(-length // 4) for length in size))
    spy = mock.patch.object(
        model.decoder, "_classify_in_strips", wraps=model.decoder._classify_in_strips
    )
    with torch.inference_mode(), spy as classify_in_strips:
        torch.testing.assert_close(model(x), expected)
    classify_in_strips.assert_called_once()


def test_loads_transformers_safetensors_file(b0, tmp_path):
    b0.save_pretrained(tmp_path)
    model = SegFormer.from_checkpoint(tmp_path / "model.safetensors", dtype=torch.float64).eval()
    x = make_image(33, 50)
    torch.testing.assert_close(model(x), b0(x).logits)


def convert_to_original_keys(state):
    def convert_key(key):
        key = re.sub(
            r"(stages|projections)\.(\d)", lambda match: f"{match[1]}{int(match[2]) + 1}", key
        )
        for pattern, replacement in (
            (r"stages(\d)\.embed_norm", r"patch_embed\1.norm"),
            (r"stages(\d)\.embed", r"patch_embed\1.proj"),
            (r"stages(\d)\.(block|norm)s?", r"\2\1"),
            ("dwconv", "dwconv.dwconv"),
            (r"decoder.projections(\d)", r"decode_head.linear_c\1.proj"),
            ("decoder.fuse", "decode_head.linear_fuse.conv"),
            ("decoder.norm", "decode_head.linear_fuse.bn"),
            ("decoder.classifier", "decode_head.linear_pred"),
        ):
            key = re.sub(pattern, replacement, key)
        return key

    return {convert_key(key): tensor for key, tensor in state.items() if "_extra_state" not in key}


def test_state_dict_preserves_eps_of_original_release(b0, tmp_path):
    expected, x = SegFormer.from_transformers(b0), make_image(33, 50)
    state = convert_to_original_keys(expected.state_dict())
    assert state.keys() > {"backbone.block3.1.attn.kv.bias", "decode_head.linear_c4.proj.weight"}
    state["decode_head.conv_seg.bias"] = torch.zeros(5)
    torch.save({"meta": {"epoch": 1}, "state_dict": state}, tmp_path / "b0.pth")
    for name, module in expected.named_modules():
        if re.search(r"stages\.\d\.norm$|norm[12]$", name):
            module.eps = 1e-6
    model = SegFormer("b0", 5, dtype=torch.float64).eval()
    loaded = SegFormer.from_checkpoint(tmp_path / "b0.pth", heads=HEADS, dtype=torch.float64)
    model.load_state_dict(loaded.state_dict())
    assert torch.equal(model(x), expected(x))


def test_from_checkpoint_with_num_classes_loads_matching_weights(b0):
    full_model = SegFormer.from_transformers(b0).float()
    encoder = convert_to_original_keys(full_model.backbone.state_dict()) | {
        "head.bias": torch.zeros(1000)
    }
    with pytest.raises(ValueError, match="num_classes must be given"):
        SegFormer.from_checkpoint(encoder)
    for checkpoint, path in ((encoder, "backbone"), (full_model.state_dict(), "decoder.fuse")):
        model = SegFormer.from_checkpoint(checkpoint, 3, heads=HEADS)
        assert model.decoder.classifier.out_channels == 3
        torch.testing.assert_close(
            *([*module.get_submodule(path).parameters()] for module in (model, full_model))
        )


def test_mismatched_checkpoint_leaves_model_unchanged(b0):
    model = SegFormer("b0", 7)
    initial_state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"size mismatch for decoder\.classifier\.weight"):
        model.load_checkpoint(b0.state_dict())
    torch.testing.assert_close(model.state_dict(), initial_state)


@pytest.mark.parametrize("size, millions", [*enumerate([3.8, 13.7, 27.5, 47.3, 64.1, 84.7])])
def test_published_parameter_counts(size, millions):
    model = SegFormer(f"B{size}", 150, device="meta")
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions


def test_stochastic_depth_drops_whole_samples_only_in_training():
    block = SegFormer(drop_path=0.5).backbone.stages[-1].blocks[-1]
    x = torch.randn(1, 2, 2, 256).expand(64, -1, -1, -1)
    assert 4 < (block(x) == x).flatten(1).all(1).sum() < 32
    assert not (block.eval()(x) == x).flatten(1).all(1).any()


@pytest.mark.parametrize(
    "run_invalid_call, message",
    [
        (lambda: SegFormer("b6"), "size must be one of"),
        (lambda: SegFormer(drop_path=1), "drop_path must be at least 0 and below 1"),
        (lambda: SegFormer()(torch.zeros(1, 4, 8, 8)), r"x must have shape \(batch, 3, \*grid\)"),
        (
            lambda: SegFormer.from_transformers(make_upstream_model(hidden_act="relu")),
            "hidden_act must",
        ),
        (
            lambda: SegFormer.from_checkpoint(make_upstream_model(**TINY_CONFIG).state_dict()),
            "none of B0 to B5",
        ),
    ],
)
def test_invalid_arguments_raise(run_invalid_call, message):
    with pytest.raises(ValueError, match=message):
        run_invalid_call()


def test_from_transformers_rejects_other_types():
    with pytest.raises(TypeError, match="but is a ReLU"):
        SegFormer.from_transformers(torch.nn.ReLU())
