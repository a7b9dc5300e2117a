import concurrent.futures
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, compilations, primitives

import jarp_eqx as jarp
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

    @pytest.mark.parametrize("fold", [trace.fold, jax.ensure_compile_time_eval])
    @pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
    @pytest.mark.parametrize(
        "block", [trace.collect, lambda: trace.inject(values={"h": [100.0]})]
    )
    def test_a_block_refuses_a_checkpoint_in_it(self, fold, jit, block):
        marked = jit(lambda x: trace.checkpoint(x, key="h"))

        @jax.jit
        def f(x):
            with fold():
                factor = marked(2.0)
            return x * factor

        with block():
            marked(2.0)  # so that it is traced before
        with pytest.raises(RuntimeError, match=r"'h' is inside trace\.fold"), block():
            f(1.0)
        assert f(1.0) == 2

    def test_a_checkpoint_in_it_that_no_transform_wants_is_left_alone(self):
        def f(x):
            with trace.fold():
                factor = float(trace.checkpoint(X[2], key="other"))
            return trace.checkpoint(factor * x, key="h")

        assert trace.capture(f, "h")(1.0)[1]["h"] == 2
        with pytest.raises(ValueError, match="The function met 'h'"):
            trace.capture(f, "typo")(1.0)

    def test_outside_tracing_it_does_nothing(self):
        with trace.fold():
            assert jax.jit(jax.grad(jnp.sin))(0.0) == 1


def memoized(f):
    def run(*args):
        with trace.memoize():
            return f(*args)

    return run


class TestMemoize:
    def test_identical_calls_are_staged_once(self):
        f = memoized(lambda x: jnp.sin(x) + jnp.sin(x))
        assert primitives(f, X) == ["sin", "add"]
        assert primitives(memoized(lambda x: (jnp.exp(2 * x), jnp.exp(2 * x))), X) == [
            "mul",
            "exp",
        ]

    def test_eagerly_they_run_once(self):
        first, second = memoized(lambda x: (jnp.sin(x), jnp.sin(x)))(X)
        assert first is second
        assert_same(first, jnp.sin(X))

    @pytest.mark.parametrize(
        "transform", [lambda f: f, jax.jit, jax.jacrev, jax.jacfwd, jax.checkpoint]
    )
    @pytest.mark.parametrize("inside", [False, True])
    def test_values_are_unchanged(self, transform, inside):
        def f(x):
            loop = jarp.fori_loop(0, 2, lambda i, c: c * x, x)
            signs = (
                1 / (x * 0.0 + 0.0 * x - 0.0 + 1),
                jnp.copysign(x, 0.0),
                jnp.copysign(x, -0.0),
            )
            return (
                jax.nn.relu(x) + jax.nn.relu(x),
                x**2,
                x**3,
                loop,
                jax.vmap(jnp.sin)(x),
                signs,
            )

        g = transform(memoized(f)) if inside else memoized(transform(f))
        assert_same(g(X), transform(f)(X), rtol=1e-6)

    @pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
    def test_effects_checkpoints_and_refs_are_never_merged(self, jit):
        seen = []
        spy = jax.jit(lambda x: trace.checkpoint(x, key="inner"))

        def f(x):
            refs = jax.new_ref(x), jax.new_ref(x)
            for _ in range(2):
                jax.debug.callback(seen.append, x)
                spy(trace.checkpoint(x, key="outer"))
                refs[0][...] += 1
            return refs[0][...], refs[1][...]

        with trace.collect() as got:
            assert_same(jit(memoized(f))(X), (X + 2, X))
        assert [len(seen), len(got["outer"]), len(got["inner"])] == [2, 2, 2]

    @pytest.mark.parametrize(
        ("make", "name"),
        [
            (jnp.copy, "copy"),
            (lambda x: jax.lax.rng_uniform(0.0, 1.0, ()), "rng_uniform"),
            (lambda x: jax.lax.empty((), bool), "empty"),
        ],
    )
    def test_calls_that_give_something_new_are_never_merged(self, make, name):
        assert primitives(memoized(lambda x: (make(x), make(x))), X) == [name] * 2

    def test_donated_results_and_changed_numpy_operands_are_recomputed(self):
        source = np.ones(2, "f4")
        with trace.memoize():
            jax.jit(lambda x: x + 1, donate_argnums=0)(jnp.sin(X))
            again, before = jnp.sin(X), jax.lax.neg(source).block_until_ready()
            source += 1
            after = jax.lax.neg(source)
        assert_same(again, jnp.sin(X))
        assert (before[0], after[0]) == (-1, -2)

    def test_composites_keep_their_marker(self):
        f = memoized(lambda x: square(x) + square(x))
        assert "stablehlo.composite" in jax.jit(f).lower(X).as_text()


square = jarp.composite(lambda x: x * x, name="test.square")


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

    def test_a_new_function_at_a_dead_ones_address_is_another_replacement(self):
        f = jax.jit(lambda x: square(x))
        for n in range(8):
            with trace.override("test.square", lambda x, n=n: x + n):
                assert f(0) == n

    @staticmethod
    def with_custom_rule(kind, f):
        if kind == "vjp":
            custom = jax.custom_vjp(f)
            custom.defvjp(lambda x: (f(x), None), lambda _, cotangent: (cotangent,))
        else:
            custom = jax.custom_jvp(f)
            custom.defjvp(lambda primals, tangents: (f(*primals), *tangents))
        return custom

    @pytest.mark.parametrize("kind", ["vjp", "jvp"])
    @pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
    def test_inside_a_trace_it_refuses_a_function_with_a_custom_rule(self, kind, jit):
        custom = jit(self.with_custom_rule(kind, lambda x: square(x)))

        def f(x):
            with trace.override("test.square", negated):
                return custom(x)

        with trace.override("test.square", negated):
            assert jax.value_and_grad(jax.jit(custom))(3.0) == (-9, 1)
        with pytest.raises(RuntimeError, match="outside every transform, or inside"):
            jax.value_and_grad(jax.jit(f))(3.0)

    @pytest.mark.skipif(
        jax.__version_info__ < (0, 12), reason="its caches may ignore a changed hash"
    )
    @pytest.mark.parametrize("kind", ["vjp", "jvp"])
    @pytest.mark.parametrize("jit", [jax.jit, jarp.filter_jit])
    def test_it_refuses_one_whose_jitted_callee_was_traced_before(self, kind, jit):
        callee = jit(lambda x: square(x))
        custom = self.with_custom_rule(kind, lambda x: callee(x))

        def f(x):
            with trace.override("test.square", negated):
                return callee(x) + custom(x)

        with pytest.raises(RuntimeError, match="outside every transform, or inside"):
            jax.value_and_grad(jax.jit(f))(3.0)

    def test_inside_a_trace_it_works_beside_and_inside_such_a_function(self):
        def f(x):
            with trace.override("test.square", lambda x: jax.nn.relu(5 * x)):
                return jax.nn.relu(square(x))

        assert jax.value_and_grad(jax.jit(f))(2.0) == (10, 5)
        custom = self.with_custom_rule("vjp", f)
        assert jax.value_and_grad(jax.jit(custom))(2.0) == (10, 1)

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
