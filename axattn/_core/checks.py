"""Argument checks. The kernels do not validate their arguments again."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from .. import _compat
from .problem import MAX_SEQLEN

MAX_HEAD_DIM_QK, MAX_HEAD_DIM_V = 256, 512
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_int(name: str, value: Any, minimum: int | None = None, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an int, but is {value!r}")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, but is {value}")
    return cast(int, value) if isinstance(value, (int, torch.SymInt)) else operator.index(value)


def check_float(name: str, value: Any, minimum: float, exclusive_maximum: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    if not minimum <= float(value) < exclusive_maximum:
        raise ValueError(
            f"{name} must be at least {minimum} and below {exclusive_maximum}, but is {value}"
        )
    return float(value)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but is {value!r}")
    return value


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but is {value!r}")
    return value


def check_axis(value: Any, axis_count: int) -> int:
    """Returns the axis counted from the front."""
    value = value if type(value) is int else check_int("axis", value)
    if not -axis_count <= value < axis_count:
        raise ValueError(
            f"axis must be from {-axis_count} to {axis_count - 1} on a grid of {axis_count} axes, "
            f"but is {value}"
        )
    return value % axis_count


def check_span(value: Any) -> int | None:
    if value is None:
        return None
    value = check_int("span", value, minimum=1)
    if value % 2 == 0:
        raise ValueError(f"span must be odd, to be centered on the query, but is {value}")
    return value


def check_sequence(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, (tuple, list, torch.nn.ParameterList)):
        raise TypeError(f"{name} must be a tuple or a list, but is a {type(value).__name__}")
    return tuple(value)


def check_per_axis(name: str, value: Any, axis_count: int, minimum: int) -> tuple[int, ...]:
    values = value if isinstance(value, (tuple, list)) else [value] * axis_count
    if len(values) != axis_count:
        raise ValueError(
            f"{name} must be one value, or one for each of {axis_count} axes, but is {value}"
        )
    return tuple(check_int(name, n, minimum) for n in values)


def check_windows(
    window: Any, shift: Any, axis_count: int, prefix: int
) -> tuple[tuple[int, ...] | None, tuple[int, ...]]:
    """Returns `window` and `shift`, each with one value per axis."""
    shift = check_per_axis("shift", shift, axis_count, minimum=0)
    if window is None:
        if any(shift):
            raise ValueError(f"shift must be 0 without a window, but is {shift}")
        return None, shift
    window = check_per_axis("window", window, axis_count, minimum=1)
    if any(offset >= size for offset, size in zip(shift, window, strict=True)):
        raise ValueError(f"shift must be less than window, {window}, but is {shift}")
    if prefix:
        raise ValueError(
            f"window={window} requires prefix=0, got prefix={prefix}: "
            "class tokens belong to no window"
        )
    return window, shift


def check_tensor(
    name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, but is sparse or nested")
    if tensor.dtype not in dtypes:
        allowed = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
        raise TypeError(f"{name} must have dtype {allowed}, but has {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(
            f"{name} must be on the input's device, {device}, but is on {tensor.device}"
        )


def get_device_type(tensor: Tensor) -> str:
    """Returns `tensor.device.type`, which is slow to read."""
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


def get_autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Returns None if autocast is disabled on the device of `tensor`."""
    device_type = get_device_type(tensor)
    if device_type not in ("meta", "lazy") and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


@_compat.assume_constant_result  # Traced by torch 2.11, it would be True under torch.compile too.
def is_exporting() -> bool:
    """Returns whether a call must lower to standard operators, without depending on its sizes."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_traced(tensor: Tensor) -> bool:
    """Returns whether a compiler, a transform or a dispatch mode intercepts tensor creation.

    New tensors may then hold no data, even if `tensor` does, as under `FakeTensorMode`.
    """
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(tensor) is not Tensor
        or _compat.is_functorch_transform_active()
        or _compat.get_dispatch_mode_count() > 0
    )


def check_qkv(q: Tensor, k: Tensor, v: Tensor, has_reduced_keys: bool = False) -> None:
    """With `has_reduced_keys`, the tokens are flat, and k can have any number of them."""
    check_tensor("q", q, FLOAT_DTYPES)
    dtypes, device, shape = (q.dtype,), q.device, q.shape
    check_tensor("k", k, dtypes, device)
    check_tensor("v", v, dtypes, device)
    k_shape, v_shape = k.shape, v.shape
    if has_reduced_keys:
        if len(shape) != 4:
            raise make_shape_error("q", q, "(batch, queries, heads, d)")
        if k_shape[:1] != shape[:1] or k_shape[2:] != shape[2:]:
            raise make_shape_error("k", k, f"({shape[0]}, keys, {shape[2]}, {shape[3]}), like q")
    elif not 4 <= len(shape) <= 6:
        raise make_shape_error("q", q, "(batch, *grid, heads, d) with 1 to 3 grid axes")
    elif k_shape != shape:
        raise make_shape_error("k", k, f"{tuple(shape)}, like q")
    if v_shape[:-1] != k_shape[:-1]:
        raise make_shape_error("v", v, f"{tuple(k_shape)}, like k, apart from the last dimension")
    for name, head_dim, limit in (
        ("q and k", shape[-1], MAX_HEAD_DIM_QK),
        ("v", v_shape[-1], MAX_HEAD_DIM_V),
    ):
        if not 1 <= head_dim <= limit:
            raise ValueError(
                f"the head dimension of {name} must be from 1 to {limit}, but is {head_dim}"
            )


def check_seqlen(seqlen: int, name: str = "q") -> None:
    if not is_exporting() and seqlen > MAX_SEQLEN:
        raise ValueError(f"{name} may have {MAX_SEQLEN} positions in a sequence, but has {seqlen}")


def check_position_parameter(name: str, tensor: Tensor, q: Tensor) -> None:
    """Position parameters may stay in float32, as parameters do in mixed precision."""
    check_tensor(name, tensor, (q.dtype, torch.float32), q.device)


def check_scale(tensor: Tensor, q: Tensor) -> None:
    check_position_parameter("scale", tensor, q)
    if tensor.shape != (q.shape[-2],):
        raise make_shape_error("scale", tensor, f"(heads,) = ({q.shape[-2]},) if it is a tensor")


def check_relative_table(name: str, tensor: Tensor, operand: Tensor) -> None:
    check_position_parameter(name, tensor, operand)
    head_count, head_dim = operand.shape[-2:]
    if (
        tensor.ndim not in (2, 3)
        or tensor.shape[-1] != head_dim
        or (tensor.ndim == 3 and tensor.shape[0] != head_count)
    ):
        raise make_shape_error(
            name, tensor, f"(2R+1, {head_dim}) or ({head_count}, 2R+1, {head_dim})"
        )
    _check_odd_length(name, tensor.shape[-2])


def check_bias_table(tensor: Tensor, q: Tensor) -> None:
    check_position_parameter("table", tensor, q)
    if tensor.ndim != 2 or tensor.shape[0] != q.shape[-2]:
        raise make_shape_error("table", tensor, f"(heads, 2R+1) with {q.shape[-2]} heads")
    _check_odd_length("table", tensor.shape[1])


def check_grid_parameters(
    q: Tensor,
    window_shape: Sequence[int],
    table: Tensor | None,
    rel: Sequence[Tensor] | None,
    prefix_bias: Tensor | None,
) -> None:
    head_count, head_dim = q.shape[-2:]
    offset_counts = [2 * size - 1 for size in window_shape]
    if rel is not None and len(rel) != len(window_shape):
        raise ValueError(
            f"rel must have a table for each of {len(window_shape)} axes, but has {len(rel)}"
        )
    expected = [
        (f"rel[{a}]", tensor, "(2n-1, d)", (offset_counts[a], head_dim))
        for a, tensor in enumerate(rel or ())
    ]
    optional_tables: list[Any] = [
        ("table", table, "(heads, 2n-1, ...)", (head_count, *offset_counts)),
        ("prefix_bias", prefix_bias, "(heads, 3)", (head_count, 3)),
    ]
    for name, tensor, form, shape in [
        *expected,
        *(row for row in optional_tables if row[1] is not None),
    ]:
        check_position_parameter(name, tensor, q)
        if tensor.shape != shape:
            raise make_shape_error(name, tensor, f"{form} = {shape}")


def check_bias(tensor: Tensor, q: Tensor, seqlen: int) -> None:
    check_position_parameter("bias", tensor, q)
    full_shape = (q.shape[0], q.shape[-2], seqlen, seqlen)
    if tensor.ndim > 4 or any(
        n != 1 and n != m for n, m in zip(tensor.shape, full_shape[4 - tensor.ndim :], strict=True)
    ):
        raise make_shape_error(
            "bias", tensor, f"(batch, heads, L, L) = {full_shape}, or broadcast to it"
        )


def check_mask(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    check_tensor(name, tensor, (torch.bool,), device)
    if tensor.shape != shape:
        raise make_shape_error(name, tensor, f"(batch, *grid) = {tuple(shape)}")


def _check_odd_length(name: str, row_count: int) -> None:
    if row_count % 2 == 0:
        raise ValueError(f"{name} must have an odd length, 2R+1, but has {row_count} offsets")


def make_shape_error(name: str, tensor: Tensor, expected: str) -> ValueError:
    return ValueError(f"{name} must have shape {expected}, but has {tuple(tensor.shape)}")
