"""`axattn.record_calls`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import axattn
from axattn import axial_attention, record_calls, use_backend
from axattn.testing.cases import Case


def test_each_call_has_its_function_backend_and_kernels():
    q = torch.randn(1, 3, 4, 2, 8)
    with record_calls() as calls:
        axial_attention(q, q, q, axis=0)
        axattn.bias_attention(q, q, q, window=2)
        axattn.sr_attention(q[0], q[0], q[0])
        with use_backend("reference"):
            axattn.criss_cross_attention(q, q, q)
    axial_attention(q, q, q, axis=0)

    assert [(call.function, call.backend, call.kernels) for call in calls] == [
        ("axial_attention", "cpu", ("attention_fwd_kernel",)),
        ("bias_attention", "cpu", ("attention_fwd_kernel",)),
        ("sr_attention", "cpu", ("attention_fwd_kernel",)),
        *[("criss_cross_attention", "reference", ())] * 2,
    ]


def test_backward_on_another_thread_updates_its_own_record():
    arguments, grad_out = Case().build()
    with record_calls() as calls:
        outputs = [axial_attention(**arguments) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        pool.submit(outputs[1].backward, grad_out).result()

    assert [call.backward_kernels for call in calls] == [(), ("attention_bwd_kernel",), ()]
    assert calls[1].backward_backend == "cpu"


def test_contexts_nest_and_ignore_other_threads():
    arguments, _ = Case().build()
    with record_calls() as outer_calls, ThreadPoolExecutor() as pool:
        with pytest.raises(ZeroDivisionError), record_calls() as inner_calls:
            axial_attention(**arguments)
            raise ZeroDivisionError
        pool.submit(axial_attention, **arguments).result()
        axial_attention(**arguments)

    assert (len(inner_calls), len(outer_calls)) == (1, 2)


def test_compiled_layer_is_recorded_without_recompiling():
    layer = torch.compile(axattn.AxialAttention2d(16, 2), fullgraph=True, backend="aot_eager")
    x = torch.randn(1, 16, 3, 5)
    layer(x)
    with torch.compiler.set_stance("fail_on_recompile"), record_calls() as calls:
        layer(x).sum().backward()

    expected = "axial_attention", ("attention_fwd_kernel",), ("attention_bwd_kernel",)
    assert [(c.function, c.kernels, c.backward_kernels) for c in calls] == [expected] * 2
