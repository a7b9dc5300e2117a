import jax
import jax.numpy as jnp
import pytest

from jarp_eqx import trace

X = jnp.arange(3.0)


def tags_of(f, *args):
    return {
        str(e.primitive): set(tags)
        for e, tags in trace.tagged(jax.make_jaxpr(f)(*args))
    }


class TestTag:
    def test_nested_blocks_and_programs_add_up(self):
        @jax.jit
        def inner(x):
            with trace.tag(("layer", 1), "a/b"):
                return jnp.sin(x)

        def f(x):
            with trace.tag("outer"), jax.named_scope("no tag"):
                x = jax.lax.scan(lambda c, _: (inner(c), None), x, length=2)[0]
            return jnp.cos(x)

        tags = tags_of(f, X)
        assert tags["sin"] == {"outer", ("layer", 1), "a/b"}
        assert (tags["scan"], tags["cos"]) == ({"outer"}, set())

    def test_tags_survive_transforms_and_show_as_scopes(self):
        def f(x):
            with trace.tag("wave"):
                return jnp.sin(x)

        assert tags_of(jax.vmap(jax.grad(f)), X)["cos"] == {"wave"}
        assert "wave/sin" in jax.jit(f).lower(X).compile().as_text()

    def test_tags_that_print_alike_stay_apart(self):
        def f(x):
            with trace.tag(1):
                x = jnp.sin(x)
            with trace.tag("1"):
                return jnp.cos(x)

        assert tags_of(f, X) == {"sin": {1}, "cos": {"1"}}

    def test_bad_arguments(self):
        with pytest.raises(TypeError, match="hashable"), trace.tag("a", []):
            pass
        with pytest.raises(TypeError, match="make_jaxpr"):
            trace.tagged(jnp.sin)
