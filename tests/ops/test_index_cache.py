"""The cache of bias_attention's index tensors."""

import weakref
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from axattn import bias_attention
from axattn.functional import _index_cache
from axattn.functional._layout import Layout
from tests.support.bias_cases import compute_dense_reference


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(_index_cache, "_cache", _index_cache.IndexCache())


def get_token_indices(height, q=None):
    layout = Layout((height, 64), (4, 4), (0, 0), 0)
    return _index_cache.get_indices(layout, torch.empty(0) if q is None else q).window_indices


def test_least_recently_used_entries_are_evicted_at_the_byte_limit(monkeypatch):
    monkeypatch.setattr(_index_cache, "MAX_BYTES", 120_000)  # an entry has 33 to 35 kB
    references = {height: weakref.ref(get_token_indices(height)) for height in (64, 65, 66)}
    assert get_token_indices(64) is references[64]()

    references[67] = weakref.ref(get_token_indices(67))

    assert [height for height, ref in references.items() if ref() is not None] == [64, 66, 67]


def test_entry_count_is_limited(monkeypatch):
    monkeypatch.setattr(_index_cache, "MAX_ENTRY_COUNT", 2)
    references = [weakref.ref(get_token_indices(height)) for height in (5, 6, 7)]
    assert [ref() is not None for ref in references] == [False, True, True]


def test_oversized_entry_is_not_stored_and_evicts_nothing(monkeypatch):
    monkeypatch.setattr(_index_cache, "MAX_BYTES", 120_000)
    small, oversized = (weakref.ref(get_token_indices(height)) for height in (64, 1024))
    assert small() is not None and oversized() is None


def test_backward_after_eviction(monkeypatch):
    monkeypatch.setattr(_index_cache, "MAX_ENTRY_COUNT", 1)
    q = torch.randn(1, 5, 7, 1, 4, dtype=torch.float64, requires_grad=True)
    out = bias_attention(q, q, q, window=(3, 4))
    get_token_indices(8)
    expected = torch.autograd.grad(compute_dense_reference(q, q, q, window=(3, 4)).sum(), q)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q), expected)


def test_call_under_fake_tensor_mode_does_not_affect_later_calls():
    q = torch.randn(1, 35, 1, 4, dtype=torch.float64)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert bias_attention(q, q, q, window=4).shape == q.shape
    out = bias_attention(q, q, q, window=4)
    assert type(out) is torch.Tensor
    torch.testing.assert_close(out, compute_dense_reference(q, q, q, window=(4,)))


def test_streams_and_graph_captures_share_no_entry(monkeypatch):
    q = SimpleNamespace(is_cuda=True, device=torch.device("cpu"))
    monkeypatch.setattr(_index_cache, "is_traced", lambda q: False)

    def get_on_stream(stream, is_capturing=False):
        with mock.patch.multiple(
            torch.cuda,
            device=nullcontext,
            current_stream=lambda: stream,
            is_current_stream_capturing=lambda: is_capturing,
        ):
            return get_token_indices(8, q)

    captured = get_on_stream(0, is_capturing=True)
    cached = get_on_stream(0)
    assert cached is get_on_stream(0) and cached is not captured
    assert get_on_stream(1) is not cached
    assert get_on_stream(0, is_capturing=True) is not cached
