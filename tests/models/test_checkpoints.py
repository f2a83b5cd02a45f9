"""State dicts from earlier releases still load.

checkpoints/ has a file for each public module, with an input and its output. Never regenerate one:
a change that cannot load it needs a migration. Run this file with `python -m` to add missing files.
"""

from functools import partial
from pathlib import Path

import pytest
import torch

import axattn
from axattn import AxialAttention2d, PositionBiasAttention2d, models
from tests.support.layers import DIM, LAYERS, TINY_SEGFORMER_SIZE, make_input
from tests.support.parity import randomize_parameters

CHECKPOINT_DIRECTORY = Path(__file__).parents[1] / "checkpoints"
MODULES = {name: partial(make_module, DIM, 2) for name, make_module in LAYERS.items()} | {
    "AxialResNet": partial(models.AxialResNet, (1, 1, 1, 1), 1 / 8, 3, span=3),
    "AxialDeepLab": lambda: models.AxialDeepLab(
        3, models.AxialResNet((1,) * 4, 1 / 8, None, span=3), width=16
    ),
    "MixTransformer": partial(models.MixTransformer, TINY_SEGFORMER_SIZE),
    "SegFormer": partial(models.SegFormer, TINY_SEGFORMER_SIZE, 3),
}


def test_every_public_module_has_a_checkpoint():
    public = {name: getattr(owner, name) for owner in (axattn, models) for name in owner.__all__}
    modules = {
        name
        for name, member in public.items()
        if isinstance(member, type) and issubclass(member, torch.nn.Module)
    }
    assert modules <= MODULES.keys()


@pytest.mark.parametrize("name", MODULES)
def test_checkpoint_loads_and_reproduces_output(name):
    stored = torch.load(CHECKPOINT_DIRECTORY / f"{name}.pt")
    with torch.device("meta"):
        module = MODULES[name]()
    module.to_empty(device="cpu").double().eval().load_state_dict(stored["state"])
    torch.testing.assert_close(compute_outputs(module, stored["x"]), stored["y"])


@pytest.mark.parametrize(
    "make_module, small_options, large_options",
    [
        (AxialAttention2d, {"max_distance": 7}, {"max_distance": 15}),
        (partial(AxialAttention2d, position="bias"), {"max_distance": 7}, {"max_distance": 15}),
        (PositionBiasAttention2d, {"size": (8, 5)}, {"size": (16, 11)}),
        (partial(PositionBiasAttention2d, position="relative"), {"size": 8}, {"size": (16, 11)}),
    ],
)
def test_state_dict_loads_into_layer_with_larger_tables(make_module, small_options, large_options):
    stored = randomize_parameters(make_module(DIM, 2, **small_options))
    layer = make_module(DIM, 2, **large_options).double()
    layer.load_state_dict(stored.state_dict())
    x = make_input("", 16, 11)
    torch.testing.assert_close(layer(x), stored(x))


def compute_outputs(module, x):
    return torch.utils._pytree.tree_leaves(module(x.double()))


if __name__ == "__main__":
    for name, make_module in MODULES.items():
        if not (path := CHECKPOINT_DIRECTORY / f"{name}.pt").exists():
            module = randomize_parameters(make_module(), std=0.2)
            x = make_input(name, 4, 7, 2) if name in LAYERS else torch.randn(2, 3, 33, 40)
            module.train()(x.double())  # for the running statistics
            state, x = module.half().state_dict(), x[:1].half()
            with torch.no_grad():
                y = compute_outputs(module.double().eval(), x)
            torch.save({"state": state, "x": x, "y": y}, path)
