"""The scales against which errors are measured, by the tolerance rule and the first-use check."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def get_max_abs(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def get_rms(tensor: Tensor) -> float:
    return tensor.square().mean().sqrt().item() if tensor.numel() else 0.0


def estimate_term_sizes(arguments: Mapping[str, Any], grad_out: Tensor) -> dict[str, float]:
    """Returns the RMS that each gradient through the softmax would have without cancellation."""

    def get_size(*names: str) -> float:
        tensors = [tensor for name in names if isinstance(tensor := arguments.get(name), Tensor)]
        return math.hypot(
            *(get_rms(tensor.detach().double().nan_to_num(0, 0, 0)) for tensor in tensors)
        )

    head_dim_qk, head_dim_v = arguments["q"].shape[-1], grad_out.shape[-1]
    grad_out_size = get_rms(grad_out.double().nan_to_num(0, 0, 0))
    dp_size = grad_out_size * get_size("v", "rel_v") * math.sqrt(head_dim_v)
    scale = get_size("scale") or abs(arguments.get("scale") or head_dim_qk**-0.5)
    term_sizes = {
        "q": dp_size
        * math.hypot(
            scale * get_size("k"), get_size("rel_q", "decomposed_rel", "rel0", "rel1", "rel2")
        ),
        "k": dp_size * math.hypot(scale * get_size("q"), get_size("rel_k")),
    }
    score_derivatives = {
        "scale": get_size("q") * get_size("k") * math.sqrt(head_dim_qk),
        "rel_q": get_size("q") * math.sqrt(head_dim_qk),
        "rel_k": get_size("k") * math.sqrt(head_dim_qk),
        "table": 1.0,
        "bias_table": 1.0,
        "bias": 1.0,
        "prefix_bias": 1.0,
        "decomposed_rel": get_size("q") * math.sqrt(head_dim_qk),
        **{f"rel{axis}": get_size("q") * math.sqrt(head_dim_qk) for axis in range(3)},
    }
    for name, derivative_size in score_derivatives.items():
        if isinstance(tensor := arguments.get(name), Tensor):
            queries_per_entry = grad_out.numel() / head_dim_v / max(1, tensor.numel())
            term_sizes[name] = dp_size * derivative_size * math.sqrt(max(1, queries_per_entry))
    if isinstance(tensor := arguments.get("rel_v"), Tensor):  # as if the probabilities were uniform
        queries_per_table = grad_out.numel() * tensor.shape[-2] / tensor.numel()
        term_sizes["rel_v"] = grad_out_size * math.sqrt(queries_per_table) / tensor.shape[-2]
    return term_sizes
