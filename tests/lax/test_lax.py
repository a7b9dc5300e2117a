import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jaxtyping import TypeCheckError
from support import assert_same, compilations

import jarp_eqx as jarp
from jarp_eqx import lax

X = jnp.arange(1.0, 5.0)


def concrete(fn):
    """The same function, made impossible to trace."""

    def untraceable(*args):
        int(jnp.zeros(()))
        return fn(*args)

    return untraceable


def keep(fn):
    return fn


def in_python(call):
    with jarp.options(fallback="silent"):
        return call(lax, concrete)


# Each takes a module like `jax.lax`, a wrapper for callbacks, an integer and an array.
PROGRAMS = {
    "cond": lambda m, w, n, x: m.cond(n > 0, w(jnp.sin), w(jnp.cos), x),
    "cond on a number": lambda m, w, n, x: m.cond(n, w(jnp.sin), w(jnp.cos), operand=x),
    "older cond": lambda m, w, n, x: m.cond(n > 0, x, w(jnp.sin), -x, w(jnp.cos)),
    "switch": lambda m, w, n, x: m.switch(n, [w(jnp.add), w(jnp.multiply)], x, 2.0),
    "one branch": lambda m, w, n, x: m.switch(n, (w(jnp.sin),), x),
    "while": lambda m, w, n, x: m.while_loop(
        lambda c: c["i"] < n,
        w(lambda c: {"i": c["i"] + 1, "x": 2 * c["x"]}),
        {"i": 0, "x": x},
    ),
    "fori": lambda m, w, n, x: m.fori_loop(
        1, n, w(lambda i, c: (c[0] + i, 2 * c[1])), (0, x)
    ),
    "fori unrolled": lambda m, w, n, x: m.fori_loop(
        0, 3, w(lambda i, c: c * x), x, unroll=2
    ),
    "scan": lambda m, w, n, x: m.scan(w(lambda c, y: (c + y, (c, 1.0))), 0.0, x),
    "scan reversed": lambda m, w, n, x: m.scan(
        w(lambda c, y: (c * y[0], c)), 1.0, (x, None), reverse=True, unroll=2
    ),
    "scan by length": lambda m, w, n, x: m.scan(
        w(lambda c, _: (2 * c, c)), x, length=3
    ),
    "map": lambda m, w, n, x: m.map(w(lambda y: {"y": y * y}), x),
    "map in batches": lambda m, w, n, x: m.map(w(jnp.sin), x, batch_size=3),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
class TestAgainstJax:
    @given(
        n=st.integers(-2, 4),
        size=st.sampled_from([0, 1, 4]),
        xp=st.sampled_from([np, jnp]),
    )
    def test_all_paths_give_the_same_values(self, program, n, size, xp):
        x = xp.arange(size, dtype="f4")
        expected = jax.tree.map(jnp.asarray, program(jax.lax, keep, n, x))
        assert_same(
            jax.tree.map(jnp.asarray, program(lax, keep, n, x)), expected, rtol=1e-6
        )
        python = in_python(lambda m, w: program(m, w, n, x))
        assert_same(jax.tree.map(jnp.asarray, python), expected, rtol=1e-6)

    @pytest.mark.parametrize("traced", [False, True])
    def test_the_same_equations_under_jit(self, program, traced):
        def jaxpr(m):
            made = jax.make_jaxpr(lambda n, x: program(m, keep, n if traced else 2, x))
            return str(made(2, X))

        assert jaxpr(lax) == jaxpr(jax.lax)

    def test_vmap_jvp_and_disable_jit(self, program):
        def results(m):
            batched = jax.vmap(lambda n: program(m, keep, n, X))(jnp.arange(3))
            return batched, jax.jvp(lambda x: program(m, keep, 2, x), (X,), (X,))[0]

        expected = results(jax.lax)
        with jax.checking_leaks():
            assert_same(results(lax), expected, rtol=1e-6)
        with jax.disable_jit():
            plain = jax.tree.map(jnp.asarray, program(lax, keep, 2, X))
        assert_same(plain, expected[1], rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["cond", "switch", "while_loop", "fori_loop", "scan", "map"]
)
def test_signatures_are_those_of_jax(name):
    def parameters(m):
        return [
            (p.name, p.kind)
            for p in inspect.signature(getattr(m, name)).parameters.values()
        ]

    assert parameters(lax) == parameters(jax.lax)


def double(state):
    return state | {"x": 2 * state["x"]}


def double_at(i, state):
    return double(state)


def double_and_emit(state, _):
    return double(state), state["tag"]


def below_eight(state):
    return state["x"] < 8


STATE = {"x": 1.0, "tag": "a"}
CALLS = {
    "cond": lambda s: lax.cond(True, double, double, s | {"x": 4 * s["x"]}),
    "switch": lambda s: lax.switch(1, [double, double], s | {"x": 4 * s["x"]}),
    "while_loop": lambda s: lax.while_loop(below_eight, double, s),
    "fori_loop": lambda s: lax.fori_loop(0, 3, double_at, s),
    "array bounds": lambda s: lax.fori_loop(np.int8(0), THREE, double_at, s),
    "scan": lambda s: lax.scan(double_and_emit, s, length=3)[0],
    "map": lambda s: lax.map(double, s | {"x": 4 * s["x"] * ONE}, batch_size=1),
}
THREE, ONE = jnp.int8(3), jnp.ones(1)


@pytest.mark.parametrize("name", CALLS)
class TestMetadataCompiles:
    @pytest.mark.parametrize("wrap", [keep, jarp.filter_jit])
    def test_with_no_warning(self, name, wrap):
        result = wrap(CALLS[name])(STATE)
        assert isinstance(result["x"], jax.Array)
        assert (result["x"], result["tag"]) == (8, "a")

    def test_under_vmap_and_grad_and_a_second_call_compiles_nothing(self, name):
        def value(x):
            return CALLS[name](STATE | {"x": x})["x"].sum()

        derivative = jax.jacfwd if name == "while_loop" else jax.grad
        for f, x in [(value, 1.0), (jax.vmap(value), ONE), (derivative(value), 1.0)]:
            assert f(x) == 8
            with compilations() as seen:
                f(x)
            assert name == "map" or not seen  # `jax.lax.map` compiles at each call


class Scale(eqx.Module):
    factor: jax.Array = jarp.array()

    def __call__(self, x):
        return self.factor * x

    def step(self, i, x):
        return self(x)


def test_modules_and_bound_methods_as_callbacks():
    with jax.numpy_dtype_promotion("standard"):
        assert lax.switch(1, [Scale(2), Scale(5)], 3.0) == 15
    assert lax.fori_loop(0, 2, Scale(2.0).step, 1.0) == 4
    other = Scale(3.0)
    with compilations() as seen:
        assert lax.fori_loop(0, 2, other.step, 1.0).item() == 9
    assert not seen
    assert jax.grad(lambda m: lax.fori_loop(0, 2, m.step, 1.0))(other).factor == 6


class Trainer(eqx.Module):
    dropout: eqx.nn.Dropout
    steps: int = 0
    previous: int = 0
    rate: float = 0.5


def advance(trainer):
    trainer.dropout(X, key=jax.random.key(0))  # needs `inference` to be concrete
    return Trainer(trainer.dropout, trainer.steps + 1, trainer.steps, trainer.rate)


@pytest.mark.parametrize("wrap", [keep, jarp.filter_jit])
@pytest.mark.parametrize(
    "loop",
    [
        lambda t: lax.fori_loop(0, 3, lambda i, t: advance(t), t),
        lambda t: lax.while_loop(lambda t: t.steps < 3, advance, t),
        lambda t: lax.scan(lambda t, _: (advance(t), None), t, length=3)[0],
        lambda t: lax.cond(True, lambda t: advance(advance(advance(t))), keep, t),
    ],
)
def test_numbers_in_a_module_are_traced_only_if_they_change(loop, wrap):
    result = wrap(loop)(Trainer(eqx.nn.Dropout(0.25)))
    expected = Trainer(eqx.nn.Dropout(0.25), jnp.int32(3), jnp.int32(2))
    assert_same(result, expected)


@pytest.mark.parametrize("wrap", [keep, concrete])
def test_numbers_in_an_output_module_are_stacked_unless_they_come_back(wrap):
    def step(trainer, x):
        return advance(trainer), (trainer, Trainer(None, rate=2.0))

    with jarp.options(fallback="silent"):
        _, (seen, fresh) = lax.scan(wrap(step), Trainer(eqx.nn.Dropout(0.25)), X)
    assert_same((seen.dropout, seen.rate), (eqx.nn.Dropout(0.25), 0.5))
    assert (seen.steps.tolist(), fresh.rate.tolist()) == ([0, 1, 2, 3], [2.0] * 4)


@pytest.mark.parametrize("wrap", [keep, concrete])
def test_a_stack_of_models_as_xs(wrap):
    layers = eqx.filter_vmap(lambda key: eqx.nn.MLP(4, 4, 2, 1, key=key))(
        jax.random.split(jax.random.key(0), 3)
    )
    arrays, rest = eqx.partition(layers, eqx.is_array)
    expected, _ = jax.lax.scan(lambda x, a: (eqx.combine(a, rest)(x), None), X, arrays)
    with jarp.options(fallback="silent"):
        result = lax.scan(wrap(lambda x, layer: (layer(x), layer)), X, layers)
    assert_same(result, (expected, layers), rtol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        lambda c, i: (c + i, c),
        lambda c, i: (c + [1][i], c),
        lambda c, i: (c + [][i], c),
    ],
)
def test_scan_over_nothing(body):
    with jarp.options(fallback="silent"):
        carry, ys = lax.scan(body, 7, jnp.zeros(0, int))
    assert (carry, ys.shape) == (7, (0,))


def test_outputs_that_cannot_be_stacked():
    with pytest.raises(TypeError, match=r"cannot be stacked.*'0' vs '1'"):
        lax.map(lambda i: str(int(i)), jnp.arange(2))
    with pytest.raises(TypeError, match=r"cannot be stacked.*shape"):
        lax.map(jnp.zeros, jnp.arange(2))


def test_marked_modules_keys_and_refs():
    carry = models.Plain(1.0, [1], jax.random.key(0))
    result = lax.fori_loop(0, 2, lambda i, m: jarp.replace(m, x=2 * m.x), carry)
    assert_same(result, jarp.replace(carry, x=4.0))
    ref = jax.new_ref(0.0)
    lax.cond(True, lambda r: r.__setitem__(..., 2.0), lambda r: None, ref)
    assert ref[...] == 2


@pytest.mark.parametrize("wrap", [keep, concrete])
@pytest.mark.parametrize(
    ("call", "subject"),
    [
        (lambda f: lax.cond(X > 0, f, f, X), "pred"),
        (lambda f: lax.cond("yes", f, f, X), "pred"),
        (lambda f: lax.cond(None, f, f, X), "pred"),
        (lambda f: lax.cond(True, 1, f, X), "true_fun"),
        (lambda f: lax.cond(True, f, 1, X), "false_fun"),
        (lambda f: lax.switch(1.0, [f], X), "index"),
        (lambda f: lax.switch(True, [f], X), "index"),
        (lambda f: lax.switch(0, [], X), "branches"),
        (lambda f: lax.switch(0, f, X), "branches"),
        (lambda f: lax.switch(0, [f] * 99 + [1], X), r"branches\[99\]"),
        (lambda f: lax.while_loop(f, keep, X), "cond_fun"),
        (lambda f: lax.while_loop(f, None, X), "body_fun"),
        (lambda f: lax.fori_loop(0.0, 1, f, X), "lower"),
        (lambda f: lax.fori_loop(0, jnp.ones(1, int), f, X), "upper"),
        (lambda f: lax.scan(f, X, length=1.5), "length"),
        (lambda f: lax.map(X, f), r"map\(\) f"),
    ],
)
def test_checked_arguments(call, subject, wrap):
    with pytest.raises(TypeCheckError, match=subject):
        call(wrap(keep))


@pytest.mark.parametrize("wrap", [keep, concrete])
def test_other_bad_arguments(wrap):
    with pytest.raises(ValueError, match="length"):
        lax.scan(wrap(lambda c, x: (c, x)), 0, X, length=2)
    with pytest.raises(TypeError, match="must return a pair"):
        lax.scan(wrap(lambda c, x: c), 0, X)
    with pytest.raises(TypeError, match="not both"):
        lax.cond(True, wrap(keep), keep, 1, operand=1)


def test_top_level_names():
    for name in ["cond", "switch", "while_loop", "fori_loop", "first_true_index"]:
        assert getattr(jarp, name) is getattr(lax, name)


@pytest.mark.parametrize(
    "call",
    [
        lambda step: lax.fori_loop(0, 1, step, 1.0),
        lambda step: jarp.filtered(jax.checkpoint)(step)(0, jnp.ones(())),
        lambda step: jarp.composite(step, name="test.step")(0, jnp.ones(())),
    ],
)
def test_a_method_of_a_plain_object_sees_its_changes(call):
    class Settings:
        def step(self, i, x):
            return x * self.k

    settings = Settings()
    for settings.k in (2.0, 3.0):
        assert call(settings.step) == settings.k


def test_a_tiny_predicate_is_true():
    assert lax.cond(1e-60, lambda: 1, lambda: 0) == jax.lax.cond(
        1e-60, lambda: 1, lambda: 0
    )
