"""torch.export and ONNX, with a dynamic batch, height and width."""

import onnxruntime
import pytest
import torch
from torch.export import Dim

from axattn import models
from tests.support.example_counts import get_example_count
from tests.support.layers import TINY_SEGFORMER_SIZE, build_layer, each_distinct_layer, make_input


def assert_exports(model, x, *other_inputs):
    dynamic_dims = dict.fromkeys((0, x.ndim - 2, x.ndim - 1), Dim.DYNAMIC)
    program = torch.export.export(model.eval(), (x,), dynamic_shapes=(dynamic_dims,))
    assert "axattn" not in str({node.target for node in program.graph.nodes})
    proto = torch.onnx.export(program, verbose=False, optimize=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    torch.testing.assert_close(
        program.module()(other_inputs[0]), model(other_inputs[0]), rtol=1e-4, atol=1e-4
    )
    for other_input in other_inputs:
        (y,) = session.run(None, {session.get_inputs()[0].name: other_input.numpy()})
        torch.testing.assert_close(torch.from_numpy(y), model(other_input), rtol=1e-4, atol=1e-4)


@each_distinct_layer
def test_layer_exports(name):
    sizes = (8, 12, 2), (10, 14, 3), (3, 4, 1), (33, 5, 2)
    assert_exports(
        build_layer(name, torch.float32),
        *(make_input(name, *size, torch.float32) for size in sizes),
    )


MODELS = (
    lambda: models.SegFormer(TINY_SEGFORMER_SIZE, 5),
    lambda: models.AxialResNet((1, 1, 1, 1), 1 / 4, 5),
)


@pytest.mark.parametrize("make_model", MODELS[: get_example_count(1)])
def test_model_exports(make_model):
    assert_exports(make_model(), torch.randn(2, 3, 96, 128), torch.randn(3, 3, 100, 141))
