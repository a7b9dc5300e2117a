import concurrent.futures
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import compilations

import jarp_eqx as jarp
from jarp_eqx import trace

X = jnp.arange(3.0)


square = jarp.composite(lambda x: x * x, name="test.square")


def negated(x):
    return -square(x)


class Offset(eqx.Module):
    value: jax.Array

    def __call__(self, x):
        return x + self.value


class TestOverride:
    @pytest.mark.parametrize(
        "jit", [lambda f: f, jax.jit, eqx.filter_jit, jarp.filter_jit]
    )
    def test_it_reaches_compiled_functions_and_may_call_the_original(self, jit):
        f, x = jit(lambda x: square(x)), jnp.array(3.0)
        assert f(x) == 9
        with trace.override("test.square", negated):
            assert (f(x), jax.grad(f)(x)) == (-9, -6)
            with trace.override("test.square", lambda x: square(x) + 1):
                assert f(x) == -8
        with compilations() as seen:
            with trace.override("test.square", negated):
                assert f(x).item() == -9
            assert f(x).item() == 9
        assert not seen

    def test_modules_with_other_arrays_are_other_replacements(self):
        f = jax.jit(square)
        for value in (1.0, 2.0, 1.0):
            with trace.override("test.square", Offset(jnp.array(value))):
                assert f(3.0) == 3 + value

    def test_an_eager_call_reaches_the_replacement_as_it_was_written(self):
        seen = []
        with trace.override("test.square", lambda *, x: seen.append(x)):
            square(x=1), square(x=1)
        assert seen == [1, 1]

    def test_other_names_and_threads_are_left_alone(self):
        with trace.override("test.other", negated):
            assert square(X[2]) == 4
        with (
            trace.override("test.square", negated),
            concurrent.futures.ThreadPoolExecutor(1) as pool,
        ):
            assert pool.submit(square, X[2]).result() == 4

    def test_the_replacement_is_not_kept(self):
        def replacement(x):
            return x

        alive = weakref.ref(replacement)
        with trace.override("test.square", replacement):
            square(X)
        del replacement
        gc.collect()
        assert alive() is None

    def test_bad_arguments(self):
        with (
            pytest.raises(ValueError, match="dotted"),
            trace.override("square", negated),
        ):
            pass
        with (
            pytest.raises(TypeError, match="takes a function"),
            trace.override("a.b", 1),
        ):
            pass
