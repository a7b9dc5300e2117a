import jax.numpy as jnp
import pytest

from jarp_eqx import lax


def test_outputs_that_cannot_be_stacked():
    with pytest.raises(TypeError, match=r"cannot be stacked.*'0' vs '1'"):
        lax.map(lambda i: str(int(i)), jnp.arange(2))
    with pytest.raises(TypeError, match=r"cannot be stacked.*shape"):
        lax.map(jnp.zeros, jnp.arange(2))
