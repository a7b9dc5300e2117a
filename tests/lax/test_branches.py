import jax
import numpy as np
import pytest

from jarp_eqx import lax


def test_a_tiny_predicate_is_true():
    assert lax.cond(1e-60, lambda: 1, lambda: 0) == jax.lax.cond(
        1e-60, lambda: 1, lambda: 0
    )


@pytest.mark.parametrize("pred", [np.array(1e-60), np.int64(2**32), 2**40])
def test_a_predicate_that_is_zero_in_32_bits_is_true(pred, wrap):
    assert lax.cond(pred, wrap(lambda: 1), wrap(lambda: 0)) == 1
