import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, primitives

import jarp_eqx as jarp
from jarp_eqx.trace import checkpoint, collect, inject

JITS = pytest.mark.parametrize(
    "jit", [lambda f: f, jax.jit, eqx.filter_jit, jarp.filter_jit]
)

X = jnp.arange(3.0)


def mark(value):
    return checkpoint(value, key="h")


def square(x):
    h = mark(x + 1)
    return h * h


def recorded(fn, *args):
    with collect() as got:
        fn(*args)
    return [np.asarray(value).tolist() for value in got.get("h", [])]


def doubling(x):
    return jax.lax.scan(lambda c, _: (2 * mark(c), None), x, length=3)[0]


def injected(f, values):
    def run(x):
        with inject(values={"h": values}):
            return f(x)

    return run


@pytest.mark.parametrize("seven", [7, np.int32(7), jnp.array(7)])
def test_constants_are_recorded_each_time_they_run(seven):
    def branch(p):
        return jax.lax.cond(p, lambda: mark(seven), lambda: mark(seven + 1))

    def loop():
        return jax.lax.scan(lambda c, _: (c, mark(seven)), 0, length=3)

    assert recorded(jax.jit(lambda: mark(seven))) == [7]
    assert recorded(jax.jit(branch), True) == [7]
    assert recorded(jax.jit(loop)) == [7] * 3


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (doubling, 1.0, [1, 2, 4]),
        (jax.grad(doubling), 1.0, [1, 2, 4]),
        (jax.grad(jax.checkpoint(doubling)), 1.0, [1, 2, 4]),
        (jax.grad(jax.grad(jax.checkpoint(doubling))), 1.0, [1, 2, 4]),
        (
            lambda x: jarp.while_loop(lambda c: c < 3, lambda c: mark(c) + 1, x),
            0,
            [0, 1, 2],
        ),
        (jax.grad(square), 2.0, [3]),
        (jax.hessian(square), 2.0, [3]),
        (jax.grad(jax.checkpoint(square)), 2.0, [3]),
        (jax.grad(jax.grad(jax.checkpoint(jax.jit(square)))), 2.0, [3]),
        (jax.vmap(square), X, [1, 2, 3]),
        (jax.vmap(jax.grad(square)), X, [1, 2, 3]),
        (jax.vmap(jax.vmap(mark)), jnp.arange(6).reshape(2, 3), [0, 1, 2, 3, 4, 5]),
        (jax.vmap(mark, 1), jnp.arange(4).reshape(2, 2), [[0, 2], [1, 3]]),
    ],
)
def test_once_each_in_order_and_a_replay_gives_the_same(f, x, expected, jit):
    f = jit(f)
    assert recorded(f, x) == expected
    with collect() as got:
        f(x)
    with inject(values=got), collect() as again:
        f(x + 1) if "while" not in primitives(f, x) else f(x)
    assert_same(again, got)


@JITS
def test_gradients_stop_only_at_an_injected_value(jit):
    f = jit(jax.grad(lambda x: x * mark(x)))
    with inject(values={"h": [5.0]}):
        assert [f(jnp.array(2.0)), f(jnp.array(2.0))] == [5, 4]


def test_a_checkpoint_in_a_linear_operator():
    with jax.numpy_dtype_promotion("standard"), collect() as got:
        x, _ = jax.scipy.sparse.linalg.bicgstab(lambda x: mark(2 * x), X)
    assert_same(x, X / 2, rtol=1e-5)
    assert got["h"]


def test_a_checkpoint_in_the_condition_of_our_batched_while_loop():
    f = jax.vmap(lambda x: jarp.while_loop(lambda c: mark(c) < 2, lambda c: c + 1, x))
    with collect():
        assert f(jnp.arange(2)).tolist() == [2, 2]


def test_a_checkpoint_in_the_condition_of_a_batched_jax_while_loop_raises():
    def f(x, limit=2):
        return jax.lax.while_loop(
            lambda c: mark(c[0]) < limit, lambda c: (c[0] + 1, c[1]), x
        )[0]

    with pytest.raises(ValueError, match=r"Use jarp\.while_loop"), collect():
        jax.vmap(f)((X, X))
    assert recorded(jax.vmap(lambda x: f((0, x))), X) == [0, 1, 2]


@pytest.mark.parametrize("outer", [lambda f: f, jax.checkpoint])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("constant", [False, True])
def test_grad_of_scan_keeps_a_loop_invariant_checkpoint_in_it(outer, inner, constant):
    @jax.value_and_grad
    @outer
    def f(w):
        def step(c, _):
            return c * inner(mark)(X[2] if constant else w), None

        return jax.lax.scan(step, w, length=3)[0]

    w = jnp.float32(2)
    hoists = jax.__version_info__ < (0, 12, 2)
    if hoists and inner is jax.checkpoint and (constant or outer is jax.checkpoint):
        with pytest.raises(RuntimeError, match=r"'h' .* would run it only once"):
            recorded(f, w)
        return
    assert recorded(f, w) == [2, 2, 2]
    assert jarp.trace.capture(f)(w)[1]["h"].tolist() == [2, 2, 2]
    run = injected(f, [5.0])
    assert run(w) == jax.jit(run)(w) == (40, 20 if constant else 60)


class TestLimits:
    """Behaviour that JAX leaves no way to change. The limits page states each."""

    def test_a_batched_cond_runs_both_branches(self):
        f = jax.vmap(lambda x: jax.lax.cond(x > 0, mark, lambda x: mark(-x), x))
        assert sorted(recorded(f, jnp.array([-1, 2]))) == [-2, -1, 1, 2]

    def test_a_batched_while_keeps_running_finished_lanes(self):
        f = jax.vmap(
            lambda x: jax.lax.while_loop(lambda c: c < 2, lambda c: mark(c) + 1, x)
        )
        assert recorded(f, jnp.array([0, 2])) == [0, 2, 1, 2]

    def test_a_batched_jax_while_miscounts_with_a_jitted_checkpoint_in_its_test(self):
        def f(x):
            return jax.lax.while_loop(
                lambda c: jax.jit(mark)(c) < 2, lambda c: c + 1, x
            )

        with collect():
            assert jax.vmap(f)(jnp.arange(2)).tolist() == [2, 3]

    def test_grad_of_remat_runs_a_while_loop_twice(self):
        @jax.checkpoint
        def f(x):
            return x * jax.lax.while_loop(lambda c: c < 2, lambda c: mark(c) + 1, 0.0)

        assert recorded(jax.grad(f), 2.0) == [0, 1, 0, 1]
        with pytest.raises(AssertionError), inject(values={"h": [5.0]}):
            jax.grad(f)(2.0)

    def test_linearize_runs_a_while_loop_twice(self):
        def f(x):
            return jax.lax.while_loop(lambda c: c < 5, lambda c: 2 * mark(c), x)

        assert recorded(lambda: jax.linearize(f, 2.0)[1](1.0)) == [2, 4, 2, 4]

    def test_a_value_that_vmap_does_not_batch_is_recorded_once(self):
        assert recorded(jax.vmap(lambda x: x + mark(X[1])), X) == [1]

    def test_programs_compiled_ahead_of_time_ignore_blocks(self):
        compiled = jax.jit(square).lower(2.0).compile()
        assert recorded(compiled, 2.0) == []
        with pytest.warns(UserWarning, match="'h'"), inject(values={"h": [5.0]}):
            assert compiled(2.0) == 9
