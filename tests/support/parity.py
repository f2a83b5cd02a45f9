"""Helpers that compare axattn's layers with other libraries and with the golden files."""

from pathlib import Path

import numpy as np
import torch

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden"


def randomize_parameters(layer, device="cpu", std=0.3):
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=std)
    return layer.to(device, torch.float64)


def compute_gradients(layer, y, grad_y, x):
    """Returns the gradients of `x` and of each parameter of `layer`, by name."""
    leaves = {"x": x, **dict(layer.named_parameters())}
    return dict(zip(leaves, torch.autograd.grad(y, [*leaves.values()], grad_y), strict=True))


def load_golden(name, prefix):
    """Returns the golden file's tensors whose keys start with `prefix`, without that prefix."""
    with np.load(GOLDEN_DIRECTORY / f"{name}.npz") as file:
        keys = [key for key in file if key.startswith(prefix) and file[key].dtype.kind != "U"]
        return {key.removeprefix(prefix): torch.from_numpy(file[key]) for key in keys}


def assert_matches_golden(layer, name, mode, device="cpu", dtype=torch.float64):
    """Compares the output, the gradients and, in training mode, the running statistics."""
    layer.to(device, dtype).train(mode == "train").requires_grad_()
    layer.load_state_dict(load_golden(name, "state/"))
    golden = load_golden(name, "")
    x, grad_y = golden["x"].to(device, dtype).requires_grad_(), golden["grad_y"].to(device, dtype)
    y = layer(x)
    actual = {
        f"grad/{key}": tensor for key, tensor in compute_gradients(layer, y, grad_y, x).items()
    }
    actual |= {"y": y, "grad_x": actual["grad/x"]}
    actual |= {f"state/{key}": tensor for key, tensor in layer.state_dict().items()}
    expected = {
        key: tensor for key, tensor in load_golden(name, f"{mode}/").items() if "flatten" not in key
    }
    tolerance = 1e-10 if dtype == torch.float64 else 1e-4
    torch.testing.assert_close(
        {key: actual[key].cpu().to(tensor.dtype) for key, tensor in expected.items()},
        expected,
        rtol=tolerance,
        atol=tolerance,
    )
