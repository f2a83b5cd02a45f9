"""The attributes, methods and submodules with which a layer passed verification.

Verification covers no other settings, so a fused layer checks its snapshot on every call.
`find_change` uses only constructs that torch.compile traces, so that they become guards.
"""

import copy
import inspect
from types import CodeType, FunctionType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from .._compat import get_child_dict, get_tensor_dict, has_call_overrides
from .reasons import format_value

_SCALAR_TYPES = NoneType, int, float, str, torch.dtype, FunctionType
_MODULE_INTERNALS = {*vars(nn.Module()), *dir(nn.Module)}


class Snapshot(NamedTuple):
    object_type: type[Any]
    constants: tuple[tuple[str, Any], ...]  # None also stands for a missing attribute
    tensor_names: tuple[str, ...] = ()
    methods: tuple[tuple[str, Any], ...] = ()
    objects: tuple[tuple[str, "Snapshot"], ...] = ()  # other attributes, such as a config
    children: tuple[tuple[str, "Snapshot"], ...] = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Snapshot":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as None: a process with other library versions must verify the layer again."""
        return NoneType, ()


def take_snapshot(module: nn.Module) -> Snapshot:
    """Records tensors by name only, so parameters can be updated, cast, moved and replaced."""
    module_type = type_before_parametrizations(module)
    names = {*vars(module)}
    methods: dict[str, Any] = {}
    code_names: set[str] = set()
    if not module_type.__module__.startswith("torch.nn."):
        methods, code_names, strings = _inspect_forward(module_type)
        # A string can be the argument of `getattr` or `hasattr`.
        names |= {*get_tensor_dict(module), *strings}
        names |= {name for name in code_names if _is_class_constant(module_type, name)}

    constants, tensor_names, objects = [], [], []
    for name in sorted(names - _MODULE_INTERNALS - methods.keys()):
        if is_parametrized(module, name):  # reading it would run the parametrization
            continue
        value = getattr(module, name, None)
        if _is_constant(value):
            constants.append((name, copy.deepcopy(value)))
        elif isinstance(value, Tensor):
            tensor_names.append(name)
        elif not isinstance(value, nn.Module):
            objects.append((name, _take_object_snapshot(value, code_names)))
    children = [
        (name, take_snapshot(child))
        for name, child in get_child_dict(module).items()
        if child is not None
    ]
    fields: list[Any] = [constants, tensor_names, methods.items(), objects, children]
    return Snapshot(type(module), *map(tuple, fields))


def find_change(module: nn.Module, snapshot: Snapshot, prefix: str = "") -> str | None:
    """Describes the first difference from `snapshot`, or a hook that the adapter could skip."""
    if (change := _find_attribute_change(module, snapshot, prefix)) is not None:
        return change
    modules = get_child_dict(module)
    for name, child_snapshot in snapshot.children:
        child: Any = modules.get(name)
        if type(child) is not child_snapshot.object_type:
            return _describe_type_change(prefix + name, child_snapshot, child)
        if has_call_overrides(child):
            return f"{prefix}{name} has a hook or a replaced forward"
        if (change := find_change(child, child_snapshot, f"{prefix}{name}.")) is not None:
            return change
    if len(modules) != len(snapshot.children):
        known_names = [name for name, _ in snapshot.children]
        for name, child in modules.items():
            if child is not None and name not in known_names:
                return f"the submodule {prefix}{name} was added"
    return None


def _find_attribute_change(owner: Any, snapshot: Snapshot, prefix: str) -> str | None:
    for name, expected in snapshot.constants:
        actual = getattr(owner, name, None)
        if type(actual) is not type(expected) or actual != expected:
            return f"{prefix}{name} changed from {format_value(expected)} to {format_value(actual)}"
    for name in snapshot.tensor_names:
        if not isinstance(actual := getattr(owner, name, None), Tensor):
            return f"{prefix}{name} changed from a tensor to {format_value(actual)}"
    for name, method in snapshot.methods:
        # A wrapper in the instance's `forward` has called this layer, so it is in effect.
        is_overridden = name != "forward" and name in owner.__dict__
        if is_overridden or getattr(snapshot.object_type, name) is not method:
            return f"the method {prefix}{name} was replaced"
    for name, object_snapshot in snapshot.objects:
        actual = getattr(owner, name, None)
        if type(actual) is not object_snapshot.object_type:
            return _describe_type_change(prefix + name, object_snapshot, actual)
        change = _find_attribute_change(actual, object_snapshot, f"{prefix}{name}.")
        if change is not None:
            return change
    return None


def _describe_type_change(name: str, snapshot: Snapshot, actual: Any) -> str:
    return (
        f"{name} changed from {format_value(snapshot.object_type)} to {format_value(type(actual))}"
    )


def _take_object_snapshot(owner: Any, code_names: set[str]) -> Snapshot:
    """Records only the fields in `code_names`, because the whole model can share a config."""
    fields = [(name, getattr(owner, name)) for name in sorted(code_names & {*dir(owner)})]
    constants = [(name, copy.deepcopy(value)) for name, value in fields if _is_constant(value)]
    return Snapshot(type(owner), tuple(constants))


def _is_constant(value: Any) -> bool:
    """Returns whether a deep copy of `value` compares equal to it."""
    if isinstance(value, dict):
        return _is_constant([*value.items()])
    if isinstance(value, (tuple, list, set)):
        return all(map(_is_constant, value))
    return isinstance(value, _SCALAR_TYPES)


def _is_class_constant(module_type: type, name: str) -> bool:
    return hasattr(module_type, name) and _is_constant(getattr(module_type, name))


def _inspect_forward(module_type: type) -> tuple[dict[str, Any], set[str], set[str]]:
    """Returns the methods that `forward` can reach, and the names and strings in their code."""
    methods: dict[str, Any] = {}
    names: set[str] = set()
    strings: set[str] = set()

    def visit_method(name: str) -> None:
        method = getattr(module_type, name, None)
        if isinstance(method, FunctionType) and name not in methods:
            methods[name] = method
            visit_code(inspect.unwrap(method).__code__)

    def visit_code(code: CodeType) -> None:
        names.update(code.co_names)
        for name in {*code.co_names} - _MODULE_INTERNALS:
            visit_method(name)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                visit_code(constant)
            elif isinstance(constant, str) and constant.isidentifier():
                strings.add(constant)

    visit_method("forward")
    return methods, names | strings, strings
