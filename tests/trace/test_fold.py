import jax
import jax.numpy as jnp
import pytest
from support import assert_same, primitives

from jarp_eqx import trace

X = jnp.arange(3.0)


class TestFold:
    @pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacrev])
    def test_results_steer_python(self, transform):
        def f(x):
            with trace.fold():
                large = jax.jit(jnp.sum)(X) > 2
            return jnp.sin(x) if large else x

        assert_same(transform(f)(X), transform(jnp.sin)(X))
        assert primitives(f, X) == ["sin"]

    @pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacrev])
    @pytest.mark.parametrize(
        "use", [jnp.sin, jax.lax.sin, lambda x: x + 1, jax.nn.relu]
    )
    def test_a_traced_value_is_an_error(self, transform, use):
        def f(x):
            with trace.fold():
                return use(x)

        with pytest.raises(TypeError, match=r"traced value was used inside .*fold"):
            transform(f)(X)

    def test_outside_tracing_it_does_nothing(self):
        with trace.fold():
            assert jax.jit(jax.grad(jnp.sin))(0.0) == 1
