"""The reference is the definition, so it is checked against independent implementations."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from axattn.backends import reference
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import ALL_INPUTS, Case, draw_case
from tests.support.backends import REFERENCE
from tests.support.example_counts import get_example_count


def compute_loop_reference(
    q, k, v, *, axis, scale, span, causal, mask=None, key_mask=None, **terms
):
    batch, *grid, heads, d = q.shape
    axis, seqlen = axis % len(grid), grid[axis]
    out = torch.zeros(v.shape, dtype=v.dtype)
    out = out + 0 * sum(t.sum() for t in (q, k, v, scale, *terms.values()) if torch.is_tensor(t))

    def get_table_entry(name, head, offset):
        if name not in terms:
            return 0
        table = terms[name][head] if name == "table" or terms[name].ndim == 3 else terms[name]
        radius = len(table) // 2
        return table[radius + max(-radius, min(radius, offset))]

    for b, *coords, h in itertools.product(*map(range, (batch, *grid, heads))):
        if mask is not None and not mask[(b, *coords)]:
            continue
        i, q_i, scores, values = coords[axis], q[(b, *coords, h)], [], []
        for j in range(seqlen):
            key = (b, *coords[:axis], j, *coords[axis + 1 :])
            is_masked = any(m is not None and not m[key] for m in (mask, key_mask))
            if is_masked or (causal and j > i) or (span and abs(j - i) > (span - 1) / 2):
                continue
            k_j = k[(*key, h)]
            factor = scale[h] if torch.is_tensor(scale) else scale or 1 / math.sqrt(d)
            score = factor * (q_i @ k_j) + get_table_entry("table", h, j - i)
            score = (
                score
                + (q_i * get_table_entry("rel_q", h, j - i)).sum()
                + (k_j * get_table_entry("rel_k", h, j - i)).sum()
            )
            if "bias" in terms:
                score = score + terms["bias"].expand(batch, heads, seqlen, seqlen)[b, h, i, j]
            scores.append(score.exp())
            values.append(v[(*key, h)] + get_table_entry("rel_v", h, j - i))
        if scores:
            out[(b, *coords, h)] = sum(map(torch.mul, scores, values)) / sum(scores)
    return out


@settings(max_examples=get_example_count(10))
@given(st.randoms())
def test_matches_explicit_loops(rng):
    case = draw_case(rng, [5, 1, 2, 6], [3, 1], max_sequence_count=6, dtypes=[torch.float64])
    case.has_float32_parameters = False
    arguments, grad_out = case.build()
    ReferenceChecker(arguments, grad_out).check(
        run_forward_backward(compute_loop_reference, arguments, grad_out)
    )


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("terms, causal", [((), False), ((), True), (("bias",), False)])
def test_matches_sdpa(axis, terms, causal):
    def compute_sdpa_reference(q, k, v, *, axis, scale, span, causal, bias=None):
        q, k, v = (t.movedim(1 + axis, -2) for t in (q, k, v))
        bias = None if bias is None else bias[:, None, None]
        out = F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale)
        return out.movedim(-2, 1 + axis)

    case = Case(
        grid=(3, 5, 8), axis=axis, optional_inputs=terms, causal=causal, dtype=torch.float64
    )
    arguments, grad_out = case.build()
    ReferenceChecker(arguments, grad_out).check(
        run_forward_backward(compute_sdpa_reference, arguments, grad_out)
    )


@pytest.mark.parametrize("elements", [50, 1000, 5000])
@pytest.mark.parametrize("span, causal", [(None, False), (7, False), (None, True)])
def test_blocks_give_the_same_results(monkeypatch, elements, span, causal):
    case = Case(
        grid=(3, 29), optional_inputs=ALL_INPUTS, span=span, causal=causal, dtype=torch.float64
    )
    arguments, grad_out = case.build()
    checker = ReferenceChecker(arguments, grad_out)
    monkeypatch.setattr(reference, "MAX_BLOCK_ELEMENTS", elements)
    monkeypatch.setattr(reference, "_LOCAL_BLOCK_M", 8)
    checker.check(REFERENCE.run(arguments, grad_out))


@settings(max_examples=get_example_count(15))
@given(st.randoms())
def test_lower_precisions(rng):
    REFERENCE.check(*draw_case(rng, [7, 1, 33], [4, 1, 17], max_sequence_count=12).build())


@pytest.mark.parametrize("dtype, error", [(torch.float32, 3e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("name", ["out", "q", "k", "v", "scale", "rel_q", "rel_v", "table", "bias"])
def test_the_tolerance_rule_rejects_small_errors(dtype, error, name):
    arguments, grad_out = Case(grid=(5, 20), optional_inputs=ALL_INPUTS, dtype=dtype).build()
    results = REFERENCE.run(arguments, grad_out)
    for factor in (1 + error, math.nan):
        with pytest.raises(AssertionError, match=name):
            ReferenceChecker(arguments, grad_out).check(results | {name: results[name] * factor})
