import concurrent.futures
import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxtyping
import models
import numpy as np
import pytest
from jaxtyping import TypeCheckError
from support import assert_same, compilations

import jarp_eqx as jarp
from jarp_eqx import lax

X = jnp.arange(1.0, 5.0)


def keep(fn):
    return fn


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
        (lambda f: lax.switch(0, [f] * 99 + [1], X), r"branches\.99"),
        (lambda f: lax.while_loop(f, keep, X), "cond_fun"),
        (lambda f: lax.while_loop(f, None, X), "body_fun"),
        (lambda f: lax.fori_loop("0", 1, f, X), "lower"),
        (lambda f: lax.fori_loop(0, jnp.ones(1, int), f, X), "upper"),
        (lambda f: lax.scan(f, X, length=[1]), "length"),
        (lambda f: lax.map(X, f), r"map\(\) f"),
    ],
)
def test_checked_arguments(call, subject, wrap):
    with pytest.raises(TypeCheckError, match=subject):
        call(wrap(keep))


def test_other_bad_arguments(wrap):
    with pytest.raises(ValueError, match="length"):
        lax.scan(wrap(lambda c, x: (c, x)), 0, X, length=2)
    with pytest.raises(TypeError, match="must return a pair"):
        lax.scan(wrap(lambda c, x: c), 0, X)
    with pytest.raises(TypeError, match="not both"):
        lax.cond(True, wrap(keep), keep, 1, operand=1)


def test_the_checks_follow_both_switches(monkeypatch):
    def call():
        return lax.cond(X > 0, keep, keep, X)

    with jarp.options(typecheck=False), pytest.raises(TypeError, match="Pred must"):
        call()
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)
    with pytest.raises(TypeError, match="Pred must"):
        call()


class Trainer(eqx.Module):
    dropout: eqx.nn.Dropout
    steps: int = 0
    previous: int = 0
    rate: float = 0.5


def advance(trainer):
    trainer.dropout(X, key=jax.random.key(0))  # needs `inference` to be concrete
    return Trainer(trainer.dropout, trainer.steps + 1, trainer.steps, trainer.rate)


@pytest.mark.parametrize("outer", [keep, jarp.filter_jit])
@pytest.mark.parametrize(
    "loop",
    [
        lambda t: lax.fori_loop(0, 3, lambda i, t: advance(t), t),
        lambda t: lax.while_loop(lambda t: t.steps < 3, advance, t),
        lambda t: lax.scan(lambda t, _: (advance(t), None), t, length=3)[0],
        lambda t: lax.cond(True, lambda t: advance(advance(advance(t))), keep, t),
    ],
)
def test_numbers_in_a_module_are_traced_only_if_they_change(loop, outer):
    result = outer(loop)(Trainer(eqx.nn.Dropout(0.25)))
    expected = Trainer(eqx.nn.Dropout(0.25), jnp.int32(3), jnp.int32(2))
    assert_same(result, expected)


def test_marked_modules_keys_and_refs():
    carry = models.Plain(1.0, [1], jax.random.key(0))
    result = lax.fori_loop(0, 2, lambda i, m: jarp.replace(m, x=2 * m.x), carry)
    assert_same(result, jarp.replace(carry, x=4.0))
    ref = jax.new_ref(0.0)
    lax.cond(True, lambda r: r.__setitem__(..., 2.0), lambda r: None, ref)
    assert ref[...] == 2


def test_numbers_in_an_output_module_are_stacked_even_if_they_are_metadata(wrap):
    def step(trainer, x):
        return advance(trainer), (trainer, Trainer(None, rate=2.0))

    _, (seen, fresh) = lax.scan(wrap(step), Trainer(eqx.nn.Dropout(0.25)), X)
    assert (seen.dropout.p.tolist(), seen.rate.tolist()) == ([0.25] * 4, [0.5] * 4)
    assert (seen.steps.tolist(), fresh.rate.tolist()) == ([0, 1, 2, 3], [2.0] * 4)


class Unmarked(eqx.Module):
    ref: object


class Marked(eqx.Module):
    ref: object = jarp.auto()


@pytest.mark.parametrize("holder", [Unmarked, Marked])
def test_a_ref_in_auto_acts_as_in_a_plain_field(holder, wrap):
    @wrap
    def double(module):
        module.ref[...] *= 2

    module = holder(jax.new_ref(X))
    lax.cond(True, double, double, module)
    lax.map(double, module)
    jarp.fallback_jit(double)(module)
    assert_same(module.ref[...], 8 * X)
    assert_same(jax.jit(lambda module: module.ref[...])(module), 8 * X)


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
    @pytest.mark.parametrize("outer", [keep, jarp.filter_jit])
    def test_with_no_warning(self, name, outer):
        result = outer(CALLS[name])(STATE)
        assert isinstance(result["x"], jax.Array)
        assert (result["x"], result["tag"]) == (8, "a")

    def test_under_vmap_and_grad_and_a_second_call_compiles_nothing(self, name):
        def value(x):
            return CALLS[name](STATE | {"x": x})["x"].sum()

        derivative = jax.jacfwd if name == "while_loop" else jax.grad
        assert derivative(value)(1.0) == 8
        for f, x in [(value, 1.0), (jax.vmap(value), ONE)]:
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
    assert lax.fori_loop(0, 2, other.step, 1.0) == 9
    assert jax.grad(lambda m: lax.fori_loop(0, 2, m.step, 1.0))(other).factor == 6


def test_a_module_as_a_callback_sees_its_changes():
    @jarp.define
    class Affine:
        weight: object
        shift: int = jarp.static()

        def __call__(self, x):
            return self.weight * x + self.shift

    layer = Affine(2.0, 0)
    for weight, shift in [(2.0, 0), (3.0, 0), (3.0, 1), (X[1], 1), (X[3], 1)]:
        layer.weight, layer.shift = weight, shift
        assert lax.cond(True, layer, layer, 1.0) == weight + shift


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


def gate(state):
    return state if state["x"] > 0 else None


@pytest.mark.parametrize("outer", [keep, jax.jit])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: lax.while_loop(lambda state: True, gate, {"x": x[0]}),
        lambda x: lax.map(gate, {"x": x}, batch_size=2),
        lambda x: lax.map(gate, {"x": x}, batch_size=4),
    ],
)
def test_an_error_speaks_of_the_users_function(call, outer):
    with (
        jarp.options(fallback="raise" if outer is keep else "warn"),
        pytest.raises(
            jax.errors.TracerBoolConversionError,
            match=r"function gate at .*argument state\.x",
        ) as caught,
    ):
        outer(call)(jnp.ones(3))
    frames = traceback.extract_tb(caught.tb)
    assert [frame.name for frame in frames][-1] == "gate"


def test_threads_share_a_trace_that_is_still_being_compiled():
    def body(i, state):
        return state | {"x": state["x"] + 1}

    def work(x):
        return lax.fori_loop(0, 2, body, {"x": x, "tag": "a"})

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(32))) == [
            {"x": x + 2, "tag": "a"} for x in range(32)
        ]
