import jax

from jarp_eqx import lax


def test_a_tiny_predicate_is_true():
    assert lax.cond(1e-60, lambda: 1, lambda: 0) == jax.lax.cond(
        1e-60, lambda: 1, lambda: 0
    )
