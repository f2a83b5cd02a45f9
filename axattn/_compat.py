"""The private names of torch that axattn uses, each with a fallback that needs only public ones.

A fallback is conservative: if a release of torch removes a name, axattn becomes slower and stays
correct.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals


def _find_private_name(path: str, fallback: Any = None) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return fallback


is_functorch_transform_active: Callable[[], bool] = _find_private_name(
    "_C._are_functorch_transforms_active", lambda: True
)
get_dispatch_mode_count: Callable[[], int] = _find_private_name(
    "_C._len_torch_dispatch_stack", lambda: 1
)
# The tensors of `is_grads_batched=True` and `jacobian(vectorize=True)`, which have no storage.
is_legacy_batched: Callable[[Tensor], bool] = _find_private_name(
    "_C._functorch.is_legacy_batchedtensor", lambda tensor: not _has_storage(tensor)
)
get_current_stream_handle: Callable[[int], int] = _find_private_name(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
HAS_VERSION_COUNTER = _find_private_name("Tensor._version") is not None

_get_tensor_dispatch_keys = _find_private_name("_C._dispatch_keys")
_get_thread_dispatch_keys = _find_private_name("_C._dispatch_tls_local_include_set")


def _has_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def _compute_non_default_key_mask() -> int | None:
    default_keys = "CPU CUDA AutogradCPU AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
    if _get_tensor_dispatch_keys is None or _get_thread_dispatch_keys is None:
        return None
    try:
        key_sets = (
            torch._C.DispatchKeySet(getattr(torch.DispatchKey, key)) for key in default_keys.split()
        )
        return ~reduce(or_, key_sets).raw_repr()
    except AttributeError:
        return None


_NON_DEFAULT_KEY_MASK = _compute_non_default_key_mask()


def can_bypass_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """Returns whether no compiler, mode, tensor subclass or profiler would see an operator call."""
    if _NON_DEFAULT_KEY_MASK is None or torch.compiler.is_compiling():
        return False
    if getattr(torch.autograd.profiler, "_is_profiler_enabled", True):
        return False
    if torch.overrides.has_torch_function(tensors):
        return False
    keys = _get_thread_dispatch_keys().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            keys |= _get_tensor_dispatch_keys(tensor).raw_repr()
    return not keys & _NON_DEFAULT_KEY_MASK


def is_forward_ad_active() -> bool:
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def get_version(tensor: Tensor) -> int:
    """Returns the count of in-place modifications. It requires `HAS_VERSION_COUNTER`."""
    return tensor._version


def assume_constant_result[Function](function: Function) -> Function:
    """Is `torch.compiler.assume_constant_result`, without the seconds that importing it takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _import_tracer_tensor_types() -> tuple[type, ...]:
    try:
        from torch._subclasses.fake_tensor import FakeTensor
        from torch._subclasses.functional_tensor import FunctionalTensor
    except ImportError:
        return ()
    return FakeTensor, FunctionalTensor


# Tracers substitute their own types for plain tensors. Other subclasses, such as quantized weights,
# can redefine the operator that a module calls.
_PLAIN_PARAMETER_TYPES = nn.Parameter, Tensor, type(None), *_import_tracer_tensor_types()
BATCH_NORM_TYPES: Any = _find_private_name(
    "nn.modules.batchnorm._BatchNorm",
    (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
)


def has_call_overrides(module: nn.Module) -> bool:
    """Returns whether `module` can have a hook, local or global, or an instance-level `forward`.

    Pruning and the legacy `weight_norm` and `spectral_norm` are forward pre-hooks.
    """
    try:
        return bool(
            module._forward_pre_hooks
            or module._forward_hooks
            or module._backward_pre_hooks
            or module._backward_hooks
            or module_globals._global_forward_pre_hooks
            or module_globals._global_forward_hooks
            or module_globals._global_backward_pre_hooks
            or module_globals._global_backward_hooks
            or "forward" in module.__dict__
        )
    except AttributeError:
        return True


def has_plain_parameters(module: nn.Module) -> bool:
    """Returns whether no direct parameter of `module` is a tensor subclass or is parametrized."""
    parameters: Any
    try:
        parameters = module._parameters.values()
        is_parametrized = "parametrizations" in module._modules
    except AttributeError:
        parameters = module.parameters(recurse=False)
        is_parametrized = hasattr(module, "parametrizations")
    for parameter in parameters:
        if type(parameter) not in _PLAIN_PARAMETER_TYPES:
            return False
    return not is_parametrized


# Unlike the public iterators, these dictionaries include the entries that are None.
HAS_MODULE_DICTS = {"_parameters", "_buffers", "_modules"} <= vars(nn.Module()).keys()


def get_child_dict(module: nn.Module) -> dict[str, nn.Module | None]:
    """Returns the direct submodules by name. It requires `HAS_MODULE_DICTS`."""
    return module._modules


def get_tensor_dict(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns the direct parameters and buffers by name. It requires `HAS_MODULE_DICTS`."""
    return {**module._parameters, **module._buffers}


def get_hook_dicts(module: nn.Module) -> list[Any]:
    """Returns the containers of the hooks that are registered on `module`."""
    return [value for name, value in vars(module).items() if name.endswith("_hooks")]


def _flatten_containers(tree: Any) -> list[Any]:
    if type(tree) not in (tuple, list, dict):
        return [tree]
    children = tree.values() if type(tree) is dict else tree
    return [leaf for child in children for leaf in _flatten_containers(child)]


get_tree_leaves: Callable[[Any], list[Any]] = _find_private_name(
    "utils._pytree.tree_leaves", _flatten_containers
)
