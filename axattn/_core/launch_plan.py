"""Launch plans: the buffers and kernel launches of a call, as data.

Planning a call takes longer than most kernels run. So a backend plans the first call of a layout
through a `PlanBuilder`, which executes and records each step, and `run_plan` repeats the steps for
later calls. A backend must allocate and modify tensors only through its builder.

A plan refers to tensors by slot, an index into one list: the call's tensors come first, then the
buffers and the results of steps.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class BufferSpec(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    like_slot: int | None  # a tensor of the call with this layout; `empty_like` is faster


class ArgumentTemplate(NamedTuple):
    """A tuple of arguments in which the tensors are replaced by their slots."""

    tuple_type: type[tuple[Any, ...]]
    constants: list[Any]  # None at the positions that are listed below
    tensor_slots: tuple[tuple[int, int], ...]  # (position, slot)
    nested_templates: tuple[tuple[int, "ArgumentTemplate"], ...]  # (position, template)


class Step(NamedTuple):
    function: Callable[..., Any]  # a kernel launch or a torch operator
    arguments: ArgumentTemplate
    result_slots: int | slice | None  # for a tensor, a tuple of tensors or no result


class LaunchPlan(NamedTuple):
    device: torch.device
    slot_count: int
    buffers: tuple[BufferSpec, ...]
    steps: tuple[Step, ...]
    outputs: ArgumentTemplate
    # For `record_calls`:
    backend: str
    kernel_names: tuple[str, ...]
    fallback_reason: str | None


def run_plan(plan: LaunchPlan, tensors: Sequence[Tensor | None]) -> Any:
    slots: list[Any] = [*tensors, *[None] * (plan.slot_count - len(tensors))]
    for slot, shape, strides, dtype, like_slot in plan.buffers:
        if like_slot is None:
            slots[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=plan.device)
        else:
            slots[slot] = torch.empty_like(slots[like_slot])
    for function, arguments, result_slots in plan.steps:
        result = function(*_bind_arguments(arguments, slots))
        if result_slots is not None:
            slots[result_slots] = result
    return _bind_arguments(plan.outputs, slots)


def _bind_arguments(template: ArgumentTemplate, slots: Sequence[Tensor | None]) -> tuple[Any, ...]:
    tuple_type, constants, tensor_slots, nested_templates = template
    values = constants.copy()
    for position, slot in tensor_slots:
        values[position] = slots[slot]
    for position, nested_template in nested_templates:
        values[position] = _bind_arguments(nested_template, slots)
    return tuple.__new__(tuple_type, values)


class PlanBuilder:
    """Executes the steps of one call and records them.

    Attributes:
        tensors: The call's tensors by name, without the absent ones.
        is_cacheable: Whether later calls of the same layout may run the plan.
    """

    def __init__(self, tensors: Mapping[str, Tensor | None]) -> None:
        # Detaching gives each slot its own object, even if the caller passes one tensor twice.
        self._slots = [None if tensor is None else tensor.detach() for tensor in tensors.values()]
        self._slots_by_id = {id(tensor): slot for slot, tensor in enumerate(self._slots)}
        self._slots_by_layout = {
            (tuple(tensor.shape), tensor.stride(), tensor.dtype): slot
            for slot, tensor in enumerate(self._slots)
            if tensor is not None
        }
        self._buffers: list[BufferSpec] = []
        self._steps: list[Step] = []
        self._kernel_names: list[str] = []
        self.tensors = {
            name: t for name, t in zip(tensors, self._slots, strict=True) if t is not None
        }
        self.device = next(iter(self.tensors.values())).device
        self.backend = ""
        self.fallback_reason: str | None = None
        self.is_cacheable = True

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, zero_fill: bool = False) -> Tensor:
        buffer = self.add_buffer(torch.empty(shape, dtype=dtype, device=self.device))
        return self.run(Tensor.zero_, buffer) if zero_fill else buffer

    def allocate_like(self, tensor: Tensor) -> Tensor:
        return self.add_buffer(torch.empty_like(tensor))

    def add_buffer(self, buffer: Tensor) -> Tensor:
        """Makes later calls allocate a tensor like `buffer`, which must be newly allocated."""
        layout = tuple(buffer.shape), buffer.stride(), buffer.dtype
        self._buffers.append(
            BufferSpec(self._add_slot(buffer), *layout, self._slots_by_layout.get(layout))
        )
        return buffer

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function` now and in every run of the plan.

        It may return None, a tensor or a tuple of tensors, and must receive all tensors through
        `arguments`, which may nest them in tuples.
        """
        template, result = self._build_template(arguments), function(*arguments)
        result_slots: int | slice | None = None
        if isinstance(result, Tensor):
            result_slots = self._add_slot(result)
        elif result is not None:
            slots = [self._add_slot(tensor) for tensor in result]
            result_slots = slice(slots[0], slots[-1] + 1)
        self._steps.append(Step(function, template, result_slots))
        return result

    def append(self, function: Callable[..., object], *arguments: Any) -> None:
        """Records a step without calling it, because the current call has done it another way."""
        self._steps.append(Step(function, self._build_template(arguments), None))

    def add_kernel_names(self, *names: str) -> None:
        self._kernel_names += names

    def build(self, outputs: tuple[Tensor | None, ...]) -> LaunchPlan:
        return LaunchPlan(
            device=self.device,
            slot_count=len(self._slots),
            buffers=tuple(self._buffers),
            steps=tuple(self._steps),
            outputs=self._build_template(outputs),
            backend=self.backend,
            kernel_names=tuple(self._kernel_names),
            fallback_reason=self.fallback_reason,
        )

    def _add_slot(self, tensor: Tensor) -> int:
        self._slots_by_id[id(tensor)] = len(self._slots)
        self._slots.append(tensor)  # The reference keeps its id unique.
        return len(self._slots) - 1

    def _build_template(self, values: tuple[Any, ...]) -> ArgumentTemplate:
        constants, tensor_slots, nested_templates = list(values), [], []
        for position, value in enumerate(values):
            if isinstance(value, Tensor):
                tensor_slots.append((position, self._slots_by_id[id(value)]))
            elif _contains_tensor(value):
                nested_templates.append((position, self._build_template(value)))
            else:
                continue
            constants[position] = None
        return ArgumentTemplate(
            type(values), constants, tuple(tensor_slots), tuple(nested_templates)
        )


def _contains_tensor(value: Any) -> bool:
    return (
        any(map(_contains_tensor, value)) if isinstance(value, tuple) else isinstance(value, Tensor)
    )


@lru_cache(maxsize=1024)
def _get_cache_entry(*key: Hashable) -> list[LaunchPlan]:
    """Returns a list that holds the plan for `key` once it has been built."""
    return []


def clear_plan_cache() -> None:
    _get_cache_entry.cache_clear()


def run_cached_plan(
    plan_call: Callable[..., tuple[Tensor | None, ...]],
    names: Sequence[str],
    tensors: Sequence[Any],
    *settings: Hashable,
) -> tuple[Any, LaunchPlan]:
    """Returns the outputs of plan_call(builder, *settings), and its plan.

    The plan is cached by `settings` and by the shape, strides, dtype and alignment of each tensor.
    Any tensor but the first may be None.
    """
    device = tensors[0].device
    if tensors[0].is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run_cached_plan(plan_call, names, tensors, *settings)
    layouts = [t is None or (t.shape, t.stride(), t.dtype, t.data_ptr() % 16) for t in tensors]
    if cache_entry := _get_cache_entry(plan_call, device, settings, tuple(layouts)):
        return run_plan(cache_entry[0], tensors), cache_entry[0]
    builder = PlanBuilder(dict(zip(names, tensors, strict=True)))
    outputs = plan_call(builder, *settings)
    plan = builder.build(outputs)
    if builder.is_cacheable:
        cache_entry.append(plan)
    return outputs, plan
