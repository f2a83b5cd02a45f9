"""Compares a copy of a layer with its adapter, in float64 and with random parameters."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from .. import _compat, backends
from .._core.call_log import suspend_recording
from .adapters import Adapter
from .dropout import SkipAttentionDropout, get_dropout_arguments
from .sample_inputs import Inputs
from .snapshot import find_change, take_snapshot
from .trace import find_trace_mismatch

_RELATIVE_TOLERANCE = 1e-6  # Some libraries compute the softmax in float32.
_LARGE_SIZE_INCREMENT = 10_000  # See sample_inputs.py.


def find_mismatch(layer: nn.Module, adapter: Adapter) -> str | None:
    """Returns the reason why `adapter` cannot replace the forward of `layer`, or None if it can."""
    if not _compat.HAS_MODULE_DICTS:
        return f"changes to a layer cannot be detected with torch {torch.__version__}"
    if "forward" in vars(layer):
        return "forward has been replaced on the instance"
    if any(parameter.is_meta for parameter in layer.parameters()):
        return "the parameters are on the meta device; call fuse after loading them"
    backend = "reference" if backends.get_unsupported_reason("cpu", torch.device("cpu")) else "cpu"
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        backends.use_backend(backend),
        suspend_recording(),
    ):
        try:
            layer = _make_randomized_copy(layer)
            return _compare_results(layer, adapter) or _compare_traces(layer, adapter)
        except Exception as error:  # A user's modified layer can raise anything.
            return f'the verification of adapter "{adapter.name}" raised {error!r}'[:200]


def _make_randomized_copy(layer: nn.Module) -> nn.Module:
    torch.default_generator.manual_seed(0)
    # The copy has no hooks: they would observe these calls, and copying one can copy its owner.
    memo = {
        id(hooks): type(hooks)()
        for module in layer.modules()
        for hooks in _compat.get_hook_dicts(module)
    }
    layer = copy.deepcopy(layer, memo).to("cpu", torch.float64)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            fan_in = parameter[0].numel() if parameter.ndim > 1 else 1
            parameter.requires_grad_().uniform_(-1, 1).mul_(fan_in**-0.5)
            if parameter.ndim < 2 and not name.endswith("bias"):
                parameter.div_(2).add_(1)
        # A neutral value, such as a head mask of ones, would conceal that the original reads it.
        for module in layer.modules():
            buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
            for name, value in (buffers | vars(module)).items():
                if _is_float_tensor(value):
                    setattr(module, name, torch.rand(value.shape, dtype=torch.float64) + 0.5)
    return layer


def _compare_results(layer: nn.Module, adapter: Adapter) -> str | None:
    """Returns a reason if the results differ on a small input, or `layer` modifies itself."""
    fused, snapshot = copy.deepcopy(layer), take_snapshot(layer)
    if (reason := find_change(layer, snapshot)) is not None:  # such as a global hook
        return reason
    for inputs in _make_float64_inputs(layer, adapter, size_increment=0):
        for mode in ("eval", "training"):
            for module in (layer, fused):
                module.train(mode == "training")
            if (reason := _compare_call(layer, fused, adapter, inputs, mode)) is not None:
                return reason
    change = find_change(layer, snapshot)
    return None if change is None else f"forward modifies the layer: {change}"


def _compare_call(
    layer: nn.Module, fused: nn.Module, adapter: Adapter, inputs: Inputs, mode: str
) -> str | None:
    if isinstance(dropout := get_dropout_arguments(fused, adapter.dropout_name), str):
        return dropout
    fused_forward = partial(adapter.forward, fused, **dict.fromkeys(dropout, 0.0))
    if isinstance(actual := _run_forward_backward(fused, fused_forward, inputs), str):
        return actual
    layer_probabilities: list[float] = []
    with SkipAttentionDropout(layer_probabilities):
        expected = _run_forward_backward(layer, layer, inputs)
    assert not isinstance(expected, str)
    adapter_probabilities = [probability for probability in dropout.values() if probability]
    difference: str | None
    if adapter_probabilities != layer_probabilities:
        difference = f"attention dropout has p={adapter_probabilities}, not p={layer_probabilities}"
    elif (difference := _find_difference(actual, expected)) is None:
        return None
    return f'adapter "{adapter.name}" does not match the layer in {mode} mode: {difference}'


def _find_difference(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    """Describes the first tensor that differs by more than the tolerance."""
    min_magnitude = 1e-3 * max(float(tensor.abs().max()) for tensor in expected.values())
    for name in expected | actual:
        if name not in actual or name not in expected:
            return f"{name} is returned only by the {'adapter' if name in actual else 'layer'}"
        if (shape := actual[name].shape) != expected[name].shape:
            return f"{name} has shape {tuple(shape)}, expected {tuple(expected[name].shape)}"
        error = float((actual[name] - expected[name]).abs().max())
        tolerance = _RELATIVE_TOLERANCE * max(float(expected[name].abs().max()), min_magnitude)
        if not error <= tolerance:
            return f"{name} differs by {error:.1e} (tolerance {tolerance:.1e})"
    return None


def _compare_traces(layer: nn.Module, adapter: Adapter) -> str | None:
    """Returns a reason if `layer` stores an activation, or treats a large input differently."""
    with torch.device("meta"):
        small_cases = _make_float64_inputs(layer, adapter, size_increment=0)
        large_cases = _make_float64_inputs(layer, adapter, _LARGE_SIZE_INCREMENT)
    for input_pair in zip(small_cases, large_cases, strict=True):
        for is_training in (False, True):
            if (reason := find_trace_mismatch(layer.train(is_training), *input_pair)) is not None:
                return reason
    return None


def _make_float64_inputs(layer: nn.Module, adapter: Adapter, size_increment: int) -> list[Inputs]:
    return [
        tuple(value.double() if _is_float_tensor(value) else value for value in inputs)
        for inputs in adapter.make_sample_inputs(layer, size_increment)
    ]


def _run_forward_backward(
    layer: nn.Module, forward: Callable[..., Any], inputs: Inputs
) -> dict[str, Tensor] | str:
    """Returns the outputs, gradients and buffers by name, or the fallback reason of `forward`."""
    torch.default_generator.manual_seed(0)
    x = inputs[0].clone().requires_grad_()
    if isinstance(result := forward(x, *inputs[1:]), str):
        return result
    outputs = _compat.get_tree_leaves(result)
    leaves = {"input": x, **dict(layer.named_parameters())}
    loss = (outputs[0] * torch.randn(outputs[0].shape, dtype=torch.float64)).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
    tensors = {f"output {index}": output for index, output in enumerate(outputs)}
    tensors |= {f"{name} gradient": grad for name, grad in zip(leaves, gradients, strict=True)}
    for name, buffer in layer.named_buffers():
        if _is_float_tensor(buffer) and buffer.numel():
            tensors[name] = buffer
    return {name: tensor.detach().clone() for name, tensor in tensors.items() if tensor is not None}


def _is_float_tensor(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point()
