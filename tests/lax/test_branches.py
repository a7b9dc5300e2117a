import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jaxtyping import TypeCheckError
from support import assert_same, compilations

from jarp_eqx import lax
from jarp_eqx.lax import first_true_index


def test_a_tiny_predicate_is_true():
    assert lax.cond(1e-60, lambda: 1, lambda: 0) == jax.lax.cond(
        1e-60, lambda: 1, lambda: 0
    )


@pytest.mark.parametrize("pred", [np.array(1e-60), np.int64(2**32), 2**40])
def test_a_predicate_that_is_zero_in_32_bits_is_true(pred, wrap):
    assert lax.cond(pred, wrap(lambda: 1), wrap(lambda: 0)) == 1


@given(
    st.lists(st.sampled_from([(), (3,), (2, 1)]), min_size=1, max_size=3),
    st.sampled_from([1, 20]),
    st.integers(0, 99),
)
def test_agrees_with_numpy_select(shapes, repeats, seed):
    random = np.random.default_rng(seed)
    conditions = [np.asarray(random.random(shape) < 0.3) for shape in shapes * repeats]
    count = len(conditions)
    expected = np.select(conditions, range(count), count).astype("i4")
    assert_same(first_true_index(conditions), expected)
    assert_same(first_true_index(np.stack(np.broadcast_arrays(*conditions))), expected)


def test_python_bools_jit_and_vmap():
    assert first_true_index((False, True, True)) == 1
    grade = jax.jit(jax.vmap(lambda x: first_true_index([x > 2, x > 1])))
    assert grade(jnp.arange(4)).tolist() == [2, 2, 1, 0]


def test_many_conditions_need_few_compilations():
    conditions = jax.device_put([np.arange(7) + 790 <= i for i in range(800)])
    with compilations() as seen:
        result = first_true_index(conditions)
    assert result.tolist() == list(range(790, 797))
    assert len(seen) < 10


@pytest.mark.parametrize(
    ("conditions", "error", "message"),
    [
        ([], ValueError, "at least one"),
        (jnp.zeros((0, 2), bool), ValueError, "at least one"),
        ([True] * 99 + [1], TypeCheckError, r"conditions\.99"),
        ([jnp.ones(2)], TypeCheckError, r"conditions\.0"),
        (jnp.ones(2), TypeCheckError, "boolean array"),
        (True, TypeCheckError, "list of conditions"),
        ([np.ones(2, bool), np.ones(3, bool)], ValueError, r"shapes \(2,\), \(3,\)"),
    ],
)
def test_bad_conditions(conditions, error, message):
    with pytest.raises(error, match=message):
        first_true_index(conditions)
