"""Patches Triton's interpreter to round like a GPU, and to check bounds and alignment hints."""

import dataclasses
from functools import cache

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def round_bfloat16_to_nearest():
    """The interpreter truncates, which would double the error of every stored result."""
    truncate = InterpreterBuilder.create_fp_trunc

    def round_to_nearest(builder, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return truncate(builder, source, dtype)
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    InterpreterBuilder.create_fp_trunc = round_to_nearest


def check_bounds():
    """Asserts that each load and store lies within the storage of one kernel argument."""
    address_ranges = []
    run_grid = GridExecutor.__call__
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def record_storages_and_run(executor, *arguments, **options):
        storages = [t.untyped_storage() for t in tree_leaves(arguments) if torch.is_tensor(t)]
        address_ranges[:] = [range(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        return run_grid(executor, *arguments, **options)

    def assert_in_bounds(pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size:
            lowest, highest = int(addresses.min()), int(addresses.max())
            assert any(lowest in r and highest in r for r in address_ranges), "out of bounds"

    def check_and_load(builder, pointers, mask, *other_arguments):
        assert_in_bounds(pointers, mask)
        return load(builder, pointers, mask, *other_arguments)

    def check_and_store(builder, pointers, value, mask, *other_arguments):
        assert_in_bounds(pointers, mask)
        return store(builder, pointers, value, mask, *other_arguments)

    GridExecutor.__call__ = record_storages_and_run
    InterpreterBuilder.create_masked_load = check_and_load
    InterpreterBuilder.create_masked_store = check_and_store


def check_alignment_hints():
    """Asserts each `tl.multiple_of`. On a GPU, a false one causes a misaligned vector access."""

    def check_and_set_attribute(handle, key, value):
        if key == "tt.divisibility":
            assert not np.any(handle.data % value[-1]), f"not a multiple of {value[-1]}"
        handle.attr[key] = value

    TensorHandle.set_attr = check_and_set_attribute


def skip_redundant_work():
    """The interpreter patches the language at every call, and computes unused overflow checks."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    get_numpy_dtype = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: get_numpy_dtype(
        tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar
    )
    patched_modules = set()
    run_grid, patch_language = GridExecutor.__call__, interpreter._patch_lang

    def reset_and_run(executor, *arguments, **options):
        patched_modules.clear()
        return run_grid(executor, *arguments, **options)

    def patch_language_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)

    GridExecutor.__call__, interpreter._patch_lang = reset_and_run, patch_language_once
