"""The law for Python numbers: `jax.lax`'s values and shapes, with no more traces."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, compilations, counted

import jarp_eqx as jarp
from jarp_eqx import lax

PRICES = [4, 5, 6]


def keep(fn):
    return fn


def as_arrays(tree):
    return jax.tree.map(jnp.asarray, tree)


class State(eqx.Module):
    x: float
    dt: float = 0.1
    n: int = 0
    frozen: bool = False


def change(state, **fields):
    return dataclasses.replace(state, **fields)


def advance(state):
    return change(state, x=state.x + state.dt)


def test_a_carry_that_is_returned_as_output_is_stacked(wrap):
    last, history = lax.scan(wrap(lambda s, _: (advance(s), s)), State(1.0), length=5)
    assert history.dt.sum() == pytest.approx(0.5)
    assert_same((last.dt, last.n, last.frozen), (0.1, 0, False))


@pytest.mark.parametrize("rate", [0.5, 0.25])
def test_no_shape_depends_on_a_value(rate, wrap):
    step = wrap(lambda carry, _: (carry, eqx.nn.Dropout(rate)))
    assert lax.scan(step, eqx.nn.Dropout(0.5), length=2)[1].p.tolist() == [rate] * 2


@pytest.mark.parametrize("tag", [None, "metadata"])
def test_a_bool_in_a_module_is_negated_as_in_jax(tag, wrap):
    def body(i, carry):
        m, tag = carry
        return change(m, x=jnp.where(~m.frozen, m.x + 1, m.x)), tag

    result, _ = lax.fori_loop(0, 3, wrap(body), (State(0.0, frozen=True), tag))
    assert result.x == 0
    assert result.frozen is True


@pytest.mark.parametrize("outer", [keep, jax.jit])
def test_the_fallback_negates_as_jax_does(outer):
    def by_index(i, total):
        return total + jnp.where(~(i == 1), PRICES[i], 0)

    def by_carry(i, carry):
        total, skip = carry
        return total + jnp.where(~skip, PRICES[i], 0), not skip

    def totals():
        return lax.fori_loop(0, 3, by_index, 0), lax.fori_loop(
            0, 3, by_carry, (0, False)
        )

    with jarp.options(fallback="silent"):
        assert outer(totals)() == (10, (10, True))


def test_the_fallback_keeps_a_narrow_dtype(wrap):
    body = wrap(lambda i, c: (c[0] * c[1], c[1]))
    assert (
        lax.fori_loop(0, 2, body, (jnp.ones(1, "bfloat16"), 0.5))[0].dtype == "bfloat16"
    )


@pytest.mark.parametrize("module", [jax.lax, lax])
def test_a_new_callback_is_traced_anew_and_numpy_is_read_at_each_call(module):
    class Stepper(eqx.Module):
        k: float

        def step(self, carry, _):
            return carry + self.k * outside, None

    def add(k, carry, _):
        return carry + k * outside, None

    def read(carry, _):
        return carry + jnp.sum(table), None

    table = np.zeros(1, "f4")
    for outside in (1.0, 2.0):
        table[0] = outside
        for step in (Stepper(1.0).step, jax.tree_util.Partial(add, 1.0), read):
            assert module.scan(step, 0.0, length=1)[0] == outside


def test_one_trace_serves_every_float_and_every_bound():
    body = counted(lambda i, state: advance(state))
    for k in range(20):
        result = lax.fori_loop(0, 1 + k % 2, body, State(float(k), dt=k / 2))
        assert (result.x, result.dt) == (k + (1 + k % 2) * k / 2, k / 2)
    assert len(body.calls) == 1


def test_a_callback_is_traced_once_whatever_it_is_paired_with():
    branch = counted(advance)
    for other in (branch, keep, lambda state: state):
        assert lax.cond(True, branch, other, State(1.0, dt=1.0)).x == 2
    assert len(branch.calls) == 1


@pytest.mark.parametrize(
    "loop",
    [
        lambda f: lambda s: lax.fori_loop(0, 1, lambda i, s: f(s), s),
        lambda f: lambda s: lax.while_loop(lambda s: s.x < 2 * s.dt, f, s),
        lambda f: lambda s: lax.cond(True, f, keep, s),
    ],
)
def test_nested_loops_trace_the_innermost_body_once(loop):
    nested = innermost = counted(advance)
    for _ in range(9):
        nested = loop(nested)
    result = nested(State(1.0, dt=1.0))
    assert (result.x, len(innermost.calls)) == (2, 1)
    assert type(result.dt) is float


@pytest.mark.parametrize(
    "through", [jax.jit, jax.checkpoint, eqx.filter_jit, jarp.filter_jit]
)
def test_a_number_that_only_passes_through_a_jit_is_untouched(through):
    result = lax.fori_loop(0, 2, lambda i, s: through(advance)(s), State(1.0, dt=0.5))
    assert_same(result, State(jnp.float32(2), 0.5))


def test_a_number_whose_dtype_changes_is_not_untouched():
    result = lax.fori_loop(0, 2, lambda i, s: State(s.x.astype("f4")), State(1))
    assert_same(result.x, jnp.float32(1))


def test_branches_that_close_over_a_module_keep_its_numbers():
    state = State(jnp.ones(()), dt=0.5)
    result = lax.cond(True, lambda: advance(state), lambda: change(state, n=1))
    assert_same(result, State(jnp.float32(1.5), 0.5, jnp.int32(0)))


def test_an_integer_that_is_too_wide_to_trace_is_metadata():
    result = lax.fori_loop(0, 2, lambda i, s: advance(s), State(0.0, 0.5, n=2**70))
    assert (result.x, result.n) == (1, 2**70)


def test_where_tracing_fails_on_a_number_it_is_metadata_and_that_is_remembered():
    @counted
    def body(i, s):
        return s if s.frozen else change(advance(s), n=s.n + 1)

    for frozen, x, n in [(False, 2, 2), (True, 1, 0), (False, 2, 2)]:
        result = lax.fori_loop(0, 2, body, State(1.0, 0.5, frozen=frozen))
        assert (result.x, result.n, result.frozen) == (x, n, frozen)
    traces = len(body.calls)
    with compilations() as seen:
        lax.fori_loop(0, 2, body, State(3.0, 0.5, n=7))
    assert (len(body.calls), seen) == (traces, [])


def test_metadata_that_depends_on_a_jax_setting_is_never_stale():
    def describe(x):
        return str(jnp.zeros(()).dtype)

    for is_wide in (False, True, False, True):
        with jax.enable_x64(is_wide):
            result = lax.cond(True, describe, describe, np.float32(0))
        assert result == ("float64" if is_wide else "float32")


class Model(eqx.Module):
    weight: jax.Array
    gain: float = 0.5
    activation: Callable = jnp.tanh


@pytest.mark.parametrize("optimiser", [optax.sgd(0.1), optax.adam(0.1)])
@pytest.mark.parametrize("jit", [keep, eqx.filter_jit])
def test_training_in_a_loop_moves_no_hyperparameter(optimiser, jit, wrap):
    @jit
    def step(carry):
        model, state = carry
        grads = eqx.filter_grad(lambda m: m.gain * m.activation(m.weight))(model)
        updates, state = optimiser.update(grads, state)
        return eqx.apply_updates(model, updates), state

    model = Model(jnp.ones(()))
    start = model, optimiser.init(eqx.filter(model, eqx.is_array))
    with jax.numpy_dtype_promotion("standard"):
        expected = step(step(start))
        looped = lax.fori_loop(0, 2, wrap(lambda i, carry: step(carry)), start)
        branched = lax.cond(True, wrap(lambda c: step(step(c))), keep, start)
    assert_same([looped, branched], [expected] * 2, rtol=1e-6)


def test_disable_jit_runs_in_python_unless_the_predicate_is_traced():
    def halve(x):
        return lax.cond(x > 1, lambda s: advance(s), keep, State(x, 1.0)).x

    with jax.disable_jit():
        assert (
            jax.grad(lambda x: lax.fori_loop(0, 2, lambda i, c: c * PRICES[i], x))(1.0)
            == 20
        )
        assert jax.vmap(halve)(jnp.arange(3.0)).tolist() == [0, 1, 3]


EDITS = [
    advance,
    lambda s: change(s, x=s.dt, dt=s.x),
    lambda s: change(s, dt=0.5),
    lambda s: change(s, dt=s.dt * 1),
    lambda s: change(s, n=s.n + 1),
    lambda s: change(s, n=0),
    lambda s: change(s, frozen=~jnp.asarray(s.frozen)),
    lambda s: change(s, x=jnp.where(s.frozen, s.x, -s.x)),
    lambda s: change(s, x=s.x * jnp.float32(2)),
    jax.jit(advance),
]
LOOPS = [
    lambda m, f, s: m.fori_loop(0, 3, f["body"], s),
    lambda m, f, s: m.while_loop(f["holds"], f["count"], (0, s)),
    lambda m, f, s: m.scan(f["step"], s, length=2),
    lambda m, f, s: m.cond(s.frozen, f["branch"], keep, s),
    lambda m, f, s: m.switch(s.n, [keep, f["branch"], advance], s),
]
floats = st.sampled_from([0.5, 1.0, np.float32(0.5)])
states = st.builds(State, floats, floats, st.integers(0, 2), st.booleans())


@settings(max_examples=50)
@given(
    st.sampled_from(LOOPS),
    st.lists(st.sampled_from(EDITS), max_size=3),
    st.lists(states, min_size=2, max_size=2),
)
def test_values_shapes_and_traces_are_those_of_jax(loop, edits, starts):
    def run(module):
        @counted
        def edit(state):
            for one in edits:
                state = one(state)
            return state

        callbacks = {
            "body": lambda i, s: edit(s),
            "holds": lambda carry: carry[0] < 2,
            "count": lambda carry: (carry[0] + 1, edit(carry[1])),
            "step": lambda s, _: (edit(s), (s, State(0.5))),
            "branch": edit,
        }
        return [loop(module, callbacks, s) for s in starts], len(edit.calls)

    (ours, our_traces), (theirs, their_traces) = run(lax), run(jax.lax)
    assert_same(as_arrays(ours), as_arrays(theirs))
    assert our_traces <= their_traces


def test_keeping_the_old_value_of_a_float_is_not_taken_for_training():
    def step(carry, _):
        m, tag = carry
        moved = change(m, x=jnp.where(~m.frozen, 9.0, m.x + 1), dt=m.x)
        return (moved, tag), m.x

    start = State(0.0, frozen=True)
    (last, _), history = lax.scan(step, (start, "metadata"), length=3)
    assert (last.x, last.dt, history.tolist()) == (3, 2, [0, 1, 2])
