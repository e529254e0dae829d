"""NumPy, JAX and custom ops, as candidates and as references."""

import sys
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import lab

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def randn(*shape, dtype=torch.float32, grad=False):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(dtype).requires_grad_(grad)


def judged(result):
    return [tensor.name for tensor in result.candidates[0].tensors]


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def numpy_layer_norm(x, eps=1e-5):
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + eps)


def numpy_softmax(x):
    weights = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@jax.jit
def jax_attention(q, k, v):
    return jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v


@pytest.mark.parametrize("as_given", [lambda x: x, np.asarray], ids=["tensor", "array"])
def test_a_numpy_function_gets_arrays_even_where_it_would_run_on_tensors(as_given):
    """On a tensor its `var` would be the unbiased one."""
    x = as_given(randn(8, 32))
    assert lab.check(numpy_layer_norm, layer_norm, x)
    assert lab.check(layer_norm, numpy_layer_norm, x)
    wrong = lab.check(partial(numpy_layer_norm, eps=1e-3), layer_norm, x)
    assert wrong.causes[0].name == "epsilon"


def test_arrays_decide_what_a_method_means_and_torch_is_kept_where_both_agree():
    x = randn(16).numpy()
    assert lab.check(lambda x: x / torch.std(x, correction=0), lambda x: x / x.std(), x)
    assert "estimate" not in lab.check(np.square, lambda x: x * x, x).summary()


def test_a_numpy_constant_leaves_a_torch_function_its_gradient():
    result = lab.check(lambda x: x / np.sqrt(2), lambda x: x * 0.5**0.5, randn(16, grad=True))
    assert (result.verdict, judged(result)) == ("rounding", ["output", "grad(x)"])


def test_a_numpy_candidate_sees_bfloat16_and_strides_and_has_no_gradient():
    seen = []

    def candidate(x):
        seen.append((x.dtype.name, x.strides))
        return np.exp(x.astype(np.float32)).astype(x.dtype)

    result = lab.check(candidate, torch.exp, randn(4, 8, dtype=torch.bfloat16, grad=True).T)
    assert result.verdict == "rounding"
    assert result.ledger[-1].allowance == "no_backward"
    assert lab.check(candidate, torch.exp, randn(4, 8).numpy()[:, ::2])
    assert {("bfloat16", (2, 16)), ("float32", (32, 8))} == {s for s in seen if s[0] != "float64"}


def test_what_a_numpy_reference_writes_in_place_is_judged():
    def reference(x, out):
        np.tanh(x, out=out)

    inputs = randn(32), torch.zeros(32)
    assert lab.check(lambda x, out: out.copy_(x.tanh()).new_empty(0).tolist(), reference, inputs)
    assert not lab.check(lambda x, out: out.copy_(x.sin()).new_empty(0).tolist(), reference, inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_numpy_reference_passes_right_kernels_and_says_that_it_estimates(dtype):
    def in_order(a, b):
        return sum(a[:, [k]].float() * b[k].float() for k in range(len(b))).to(dtype)

    operands = randn(8, 512, dtype=dtype).abs(), randn(512, 8, dtype=dtype).abs()
    assert lab.check(in_order, np.matmul, operands)
    x = randn(8, 64, dtype=dtype)
    result = lab.check(lambda x: x.softmax(-1), numpy_softmax, x)
    assert result.verdict == "rounding"
    assert "the budget is an estimate, as the reference is NumPy code" in result.summary()
    assert lab.check(lambda x: (1.1 * x).softmax(-1), numpy_softmax, x).verdict == "mismatch"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_jitted_function_is_judged_with_its_gradients_on_either_side(dtype):
    qkv = tuple(randn(2, n, 16, dtype=dtype, grad=True).flip(i) for i, n in enumerate((9, 9, 9)))
    for sides in (
        (jax_attention, F.scaled_dot_product_attention),
        (
            F.scaled_dot_product_attention,
            jax_attention,
        ),
    ):
        result = lab.check(*sides, qkv)
        assert (result.verdict, len(judged(result))) == ("rounding", 4)
    assert not jax.config.jax_enable_x64


def test_a_wrong_custom_vjp_is_a_mismatch_in_the_gradient_alone():
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, g: (2 * x**2 * g,))
    for sides in (jax.jit(cube), lambda x: x**3), (lambda x: x**3, cube):
        (outcome,) = lab.check(*sides, randn(64, grad=True)).candidates
        assert [tensor.verdict for tensor in outcome.tensors] == ["rounding", "mismatch"]


def test_jax_may_be_unjitted_and_take_its_own_arrays_trees_and_static_arguments():
    def candidate(params, ids, scale):
        rows = params["table"][ids].at[0].set(0)
        return {"rows": jnp.tanh(rows) * scale, "best": rows.argmax(-1)}

    def reference(params, ids, scale):
        rows = params["table"][ids].index_fill(0, torch.tensor(0), 0)
        return {"rows": rows.tanh() * scale, "best": rows.argmax(-1)}

    tensors = {"table": randn(9, 8)}, torch.tensor([3, 1, 4, 1]), 3
    arrays = {"table": jnp.array(tensors[0]["table"].numpy())}, jnp.array([3, 1, 4, 1]), 3
    for function, inputs in (candidate, tensors), (jax.jit(candidate, static_argnums=2), arrays):
        result = lab.check(function, reference, inputs, gradients=True)
        assert (result.verdict, len(judged(result))) == ("rounding", 3)


def test_jax_does_not_narrow_large_whole_numbers():
    assert lab.check(jax.jit(lambda i: i + 1), lambda i: i + 1, torch.tensor([2**40, 3]))


def test_the_gradient_of_complex_numbers_follows_torchs_convention():
    z = torch.complex(randn(32), randn(32).flip(0)).requires_grad_()
    assert "grad(input0)" in judged(result := lab.check(jax.jit(jnp.sin), torch.sin, z))
    assert result.verdict == "rounding"


def test_a_custom_op_runs_in_its_own_dtype_alone_and_its_backward_is_judged():
    seen = set()

    @torch.library.custom_op("lab_tests::sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        seen.add(x.dtype)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    x = randn(64, grad=True)
    assert lab.check(sine, torch.sin, x).ledger[-1].allowance == "no_backward"
    assert seen == {torch.float32}
    sine.register_autograd(
        lambda ctx, gradient: -gradient * ctx.saved_tensors[0].cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    (outcome,) = lab.check(torch.ops.lab_tests.sine, torch.sin, x).candidates
    assert [tensor.verdict for tensor in outcome.tensors] == ["rounding", "mismatch"]


def test_a_failing_numpy_or_jax_function_is_quoted_in_its_own_words():
    with pytest.raises(lab.LabError, match=r"candidate fails.*axis 3 is out of bounds"):
        lab.check(lambda x: np.sum(x, axis=3), torch.sum, randn(4))
    with pytest.raises(lab.LabError, match=r"reference fails.*axis 3 is out of bounds"):
        lab.check(torch.sum, lambda x: jnp.sum(x, axis=3), randn(4))


def test_tritons_interpreter_gets_no_verdict_in_bfloat16(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "triton", ModuleType("triton"))

    def launcher(x):
        x.data_ptr()
        return torch.relu(x)

    with pytest.raises(lab.LabError, match="interpreter computes wrongly in bfloat16"):
        lab.check(launcher, torch.relu, randn(4, dtype=torch.bfloat16))
    assert lab.check(launcher, torch.relu, randn(4))
