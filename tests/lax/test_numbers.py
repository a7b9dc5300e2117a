"""The law: a loop gives what Python gives, with numbers outside modules as arrays."""

import dataclasses
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jaxtyping import Array, TypeCheckError
from support import assert_same, compilations, counted

import jarp_eqx as jarp
from jarp_eqx import lax

PRICES = [4, 5, 6]


def keep(fn):
    return fn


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
def test_the_traces_of_nested_loops_do_not_multiply(loop):
    nested = innermost = counted(advance)
    for _ in range(9):
        nested = loop(nested)
    result = nested(State(1.0, dt=1.0))
    assert result.x == 2
    assert len(innermost.calls) <= 10  # once, and once more for each level
    assert type(result.dt) is float


def test_branches_that_close_over_a_module_keep_its_numbers():
    state = State(jnp.ones(()), dt=0.5)
    result = lax.cond(True, lambda: advance(state), lambda: change(state, n=1))
    assert_same(result, State(jnp.float32(1.5), 0.5, jnp.int32(0)))


def test_an_integer_that_is_too_wide_to_trace_is_metadata():
    result = lax.fori_loop(0, 2, lambda i, s: advance(s), State(0.0, 0.5, n=2**70))
    assert (result.x, result.n) == (1, 2**70)


def test_metadata_that_depends_on_a_jax_setting_is_never_stale():
    def describe(x):
        return str(jnp.zeros(()).dtype)

    for is_wide in (False, True, False, True):
        with jax.enable_x64(is_wide):
            result = lax.cond(True, describe, describe, np.float32(0))
        assert result == ("float64" if is_wide else "float32")


def test_disable_jit_runs_in_python_unless_the_predicate_is_traced():
    def halve(x):
        return lax.cond(x > 1, lambda s: advance(s), keep, State(x, 1.0)).x

    with jax.disable_jit():
        assert (
            jax.grad(lambda x: lax.fori_loop(0, 2, lambda i, c: c * PRICES[i], x))(1.0)
            == 20
        )
        assert jax.vmap(halve)(jnp.arange(3.0)).tolist() == [0, 1, 3]


class Python:
    """The oracle: the same callbacks in plain Python."""

    @staticmethod
    def fori_loop(lower, upper, body, carry):
        for i in range(lower, upper):
            carry = body(jnp.asarray(i), carry)
        return carry

    @staticmethod
    def while_loop(holds, body, carry):
        while holds(carry):
            carry = body(carry)
        return carry

    @staticmethod
    def scan(step, carry, length):
        outputs = []
        for _ in range(length):
            carry, output = step(carry, None)
            outputs.append(output)
        return carry, jax.tree.map(lambda *rows: jnp.array(rows), *outputs)

    @staticmethod
    def cond(pred, if_true, if_false, operand):
        return if_true(operand) if pred else if_false(operand)

    @staticmethod
    def switch(index, branches, operand):
        return branches[index](operand)


class Model(eqx.Module):
    weight: jax.Array
    scale: float = 2.0  # no edit changes this one, or the next
    double: bool = True
    t: float = 0.0
    before: float = 0.0
    steps: int = 0
    on: bool = False


def descend(model):
    grads = eqx.filter_grad(lambda m: m.scale * m.weight**2)(model)
    update = jax.tree.map(lambda g: -g / 8, grads)
    return eqx.apply_updates(model, update)


# Each takes a module like `lax`, and a model.
EDITS = {
    "train": lambda m, s: descend(s),
    "train if": lambda m, s: m.cond(s.weight > 0.5, descend, keep, s),
    "is True": lambda m, s: change(s, weight=s.weight * (2 if s.double is True else 1)),
    "type": lambda m, s: change(s, weight=s.weight + (type(s.scale) is float) * 1),
    "tick": lambda m, s: change(s, t=s.t + s.scale),
    "swap": lambda m, s: change(s, t=s.before, before=s.t),
    "follow": lambda m, s: change(s, before=s.t),
    "reset": lambda m, s: change(s, t=0.5, steps=0),
    "count": lambda m, s: change(s, steps=s.steps + 1),
    "count if": lambda m, s: m.cond(
        s.weight > 1, lambda s: change(s, steps=s.steps + 1), keep, s
    ),
    "toggle": lambda m, s: change(s, on=s.on ^ True),
    "if": lambda m, s: change(s, weight=-s.weight) if s.on else s,
    "index": lambda m, s: change(s, weight=s.weight + PRICES[s.steps % 3]),
    "use": lambda m, s: change(s, weight=s.weight + s.t),
    "inner loop": lambda m, s: m.fori_loop(
        0, 2, lambda i, s: change(s, t=s.t + 0.5), s
    ),
}
# The carry is a model and a count.
LOOPS = {
    "fori_loop": lambda m, f, c: (m.fori_loop(0, 3, lambda i, c: f(c), c), ()),
    "while_loop": lambda m, f, c: (m.while_loop(lambda c: c[1] < 3, f, c), ()),
    "scan": lambda m, f, c: m.scan(lambda c, _: (f(c), c), c, length=3),
    "cond": lambda m, f, c: (m.cond(c[0].double, f, keep, c), ()),
    "switch": lambda m, f, c: (m.switch(c[0].steps, [f, keep, f], c), ()),
}
halves = st.sampled_from([0.0, 0.5, 2.0])
models = st.builds(
    Model,
    st.sampled_from([np.float32(0.5), np.float32(2)]),
    *(halves, st.booleans(), halves, halves, st.integers(0, 2), st.booleans()),
)


@pytest.mark.parametrize("outer", [keep, jarp.filter_jit], ids=["eager", "filter_jit"])
@pytest.mark.parametrize("in_python", [False, True], ids=["compiled", "python"])
@settings(max_examples=25)
@given(
    loop=st.sampled_from(list(LOOPS)),
    edits=st.lists(st.sampled_from(list(EDITS)), min_size=1, max_size=3),
    start=models,
)
def test_the_law(outer, in_python, loop, edits, start):
    def run(m, start):
        def step(carry):
            model, count = carry
            for name in edits:
                model = EDITS[name](m, model)
            return model, [1, 2, 3][count] if in_python else count + 1

        return LOOPS[loop](m, step, (start, 0))

    # No loop can index a list by a count that depends on a weight that jit traces.
    assume(outer is keep or not {"count if", "index"} <= set(edits))
    expected = run(Python, start)
    needs_python = in_python or {"if", "index"} & set(edits)
    with jarp.options(fallback="silent" if needs_python else "raise"):
        result = outer(run)(lax, start)
    np.testing.assert_array_equal(values(result), values(expected))
    (model, _), _ = result
    assert_same((model.scale, model.double), (start.scale, start.double))


def values(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


class Net(eqx.Module):
    layer: object
    scale: float = 2.0


def loss(net):
    x = jnp.ones(2)
    return net.scale * jnp.sum(net.layer(x) if callable(net.layer) else net.layer) ** 2


def train(net):
    grads = eqx.filter_grad(loss)(net)
    return eqx.apply_updates(net, jax.tree.map(lambda g: -0.1 * g, grads))


def train_unless_nan(net):
    new = train(net)
    return lax.cond(jnp.isnan(loss(new)), lambda: net, lambda: new)


@pytest.mark.parametrize(
    ("has_mlp", "step"),
    [(False, train), (True, train_unless_nan), (True, eqx.filter_jit(train))],
    ids=["only arrays", "cond", "filter_jit"],
)
def test_training_in_a_loop_moves_no_hyperparameter(has_mlp, step, wrap):
    mlp = eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
    start = Net(mlp if has_mlp else jnp.ones(2))
    body = wrap(lambda i, net: step(net))
    expected = train(train(start))
    assert expected.scale == 2
    for _ in range(2):
        assert_same(lax.fori_loop(0, 2, body, start), expected, rtol=1e-5)


def test_a_float_that_changes_beside_training_is_a_fixed_array():
    class Annealed(jarp.Module):
        weight: Array = jarp.array()
        heat: Array = jarp.array(trainable=False)

    def body(i, m):
        grads = jarp.filter_grad(lambda m: -m.heat * m.weight)(m)
        return jarp.replace(eqx.apply_updates(m, grads), heat=m.heat / 2)

    result = lax.fori_loop(0, 2, body, Annealed(0.0, 2.0))
    assert (result.weight, result.heat) == (-3, 0.5)


def test_a_changed_number_is_traced_so_its_next_start_compiles_nothing():
    body = counted(lambda i, s: s if s.frozen else advance(s))
    assert_same(lax.fori_loop(0, 2, body, State(1.0, 0.5)), State(jnp.float32(2), 0.5))
    with compilations() as seen:
        assert lax.fori_loop(0, 2, body, State(1.0, 0.5)).x == 2
        assert len(body.calls) == 2
        assert lax.fori_loop(0, 2, body, State(3.0, 0.5)).x == 4
    assert seen == []
    frozen = State(1.0, 0.5, frozen=True)
    assert_same(lax.fori_loop(0, 2, body, frozen), frozen)


@pytest.mark.parametrize("dt", [0.1, 1e-300, float("inf")])
def test_a_held_float_keeps_all_its_digits(dt, wrap):
    state = State(jnp.ones(()), dt)
    assert_same(lax.cond(True, wrap(keep), keep, state), state)
    assert_same(lax.fori_loop(0, 2, wrap(lambda i, s: s), state), state)


def test_a_number_that_keeps_compiling_a_loop_is_named(caplog):
    def body(i, state):
        return advance(state)

    for k in range(10):
        lax.fori_loop(0, 1, body, State(float(k), dt=k + 1.0))
    (message,) = caplog.messages
    assert "state.dt" in message
    assert "array()" in message
    assert "state.x" not in message


@pytest.mark.parametrize(
    ("program", "error"),
    [
        (lambda w, s: lax.while_loop(lambda s: ~s.frozen, w(keep), s), TypeCheckError),
        (
            lambda w, s: lax.cond(1, w(lambda s: s.n.ravel()), keep, s),
            AttributeError,
        ),
        (lambda w, s: lax.fori_loop(0, 1, w(lambda i, s: s.n[None]), s), TypeError),
    ],
)
def test_using_a_held_number_as_an_array_names_the_fix(program, error, wrap):
    with (
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        pytest.raises(error, match=r"(?s)\.n, .*\.frozen.*jarp\.array\(\)"),
    ):
        program(wrap, State(0.0))


def test_marked_as_an_array_a_flag_is_negated_and_any_value_shares_a_trace():
    class Search(jarp.Module):
        steps: Array = jarp.array()
        done: Array = jarp.array(default=False)

    def holds(search):
        return ~search.done

    look = counted(lambda s: Search(s.steps + 1, s.steps >= 2))
    assert [lax.while_loop(holds, look, Search(n)).steps for n in (0, 5)] == [3, 6]
    assert len(look.calls) == 1


def test_a_changed_number_that_must_not_be_an_array_names_the_fix():
    class Counter(jarp.Module):
        count: int = 0

    with pytest.raises(TypeCheckError, match=r"(?s)changes c\.count.*jarp\.array"):
        lax.fori_loop(0, 2, lambda i, c: Counter(c.count + 1), Counter())


def test_an_error_of_the_body_is_left_alone():
    def check(state):
        raise ValueError(f"{state.n} steps")

    with pytest.raises(ValueError, match=r"^0 steps") as caught:
        lax.cond(True, check, check, State(0.0))
    assert caught.value.__context__ is None
    assert "array()" not in str(getattr(caught.value, "__notes__", ""))


@pytest.mark.parametrize(
    ("body", "start", "fix"),
    [
        (lambda i, total: total + PRICES[i], 0, r"jnp\.asarray\(items\)"),
        (lambda i, total: total if i else -total, 0, r"jnp\.where"),
        (lambda i, word: word + "!", "go", r"jarp\.array\(\)"),
    ],
)
def test_the_warning_says_when_a_loop_is_unrolled(body, start, fix):
    def loop():
        return lax.fori_loop(0, 3, body, start)

    with pytest.warns(jarp.FallbackWarning) as eager:
        loop()
    assert "unrolls" not in str(eager[0].message)
    with pytest.warns(jarp.FallbackWarning, match=f"unrolls.*{fix}"):
        jarp.filter_jit(loop)()


def test_a_branch_in_python_is_not_said_to_be_unrolled():
    with pytest.warns(jarp.FallbackWarning) as caught:
        jarp.filter_jit(lambda: lax.cond(True, lambda: "a", lambda: "b"))()
    assert "unrolls" not in str(caught[0].message)
