"""Errors and warnings about tracing speak of the user's code."""

import inspect
import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest

import jarp_eqx as jarp
from jarp_eqx import lax

MLP = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
STACK = eqx.filter_vmap(lambda: MLP, axis_size=2)()


def branch(model):
    return model if model.layers[1].bias[0] > 0 else None


def body(i, model):
    return model if model.layers[1].bias[0] > 0 else None


def step(model, x):
    return model if model.layers[1].bias[0] > 0 else None


def by_keyword(x, *, model):
    return model if model.layers[1].bias[0] > 0 else None


@pytest.mark.parametrize(
    ("fn", "call"),
    [
        (branch, lambda: jarp.filter_jit(branch)(MLP)),
        (branch, lambda: jarp.filter_jit(branch, donate="warn")(MLP)),
        (by_keyword, lambda: jarp.filter_jit(by_keyword)(jnp.ones(1), model=MLP)),
        (branch, lambda: jarp.fallback_jit(branch)(MLP)),
        (branch, lambda: lax.cond(True, branch, branch, MLP)),
        (branch, lambda: lax.switch(0, [branch, branch], MLP)),
        (branch, lambda: lax.while_loop(lambda m: True, branch, MLP)),
        (branch, lambda: lax.while_loop(branch, lambda m: m, MLP)),
        (body, lambda: lax.fori_loop(0, 2, body, MLP)),
        (step, lambda: lax.scan(step, MLP, length=2)),
        (branch, lambda: lax.map(branch, STACK)),
    ],
)
def test_the_error_names_the_function_and_the_path(fn, call):
    with (
        jarp.options(fallback="raise"),
        pytest.raises(jax.errors.TracerBoolConversionError) as caught,
    ):
        call()
    message = str(caught.value)
    line = inspect.getsourcelines(fn)[1]
    assert f"the function {fn.__name__} at {__file__}:{line}" in message
    assert "the argument model.layers.1.bias" in message
    assert traceback.extract_tb(caught.tb)[-1].name == fn.__name__


def test_a_module_calls_itself_self():
    class Gate(eqx.Module):
        w: jax.Array

        def __call__(self):
            return bool(self.w)

        def method(self):
            return bool(self.w)

    for fn in (Gate(jnp.ones(())), Gate(jnp.ones(())).method):
        with pytest.raises(jax.errors.TracerBoolConversionError, match=r"t self\.w\."):
            jarp.filter_jit(fn)()


class Counter(eqx.Module):
    x: jax.Array
    steps: int = 0


@pytest.mark.parametrize("jit", [jarp.filter_jit, jarp.fallback_jit])
def test_a_number_that_keeps_changing_gets_one_warning(jit, caplog):
    def advance(state, mode):
        return Counter(state.x, state.steps + 1)

    f, state = jit(advance), Counter(jnp.ones(1))
    for i in range(24):
        state = f(state, "ab"[i % 2])
        assert i < 19 or len(caplog.records) == 1
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("jarp_eqx", "WARNING")
    assert "advance was traced" in record.message
    assert "number at state.steps keeps changing" in record.message
    assert "jnp.asarray" in record.message


def test_a_number_in_a_marked_field_is_named_too(caplog):
    f = jarp.filter_jit(lambda plain: 0)
    for i in range(10):
        f(models.Plain(either=i / 2))
    assert "plain.either keeps" in caplog.text


def test_other_causes_of_tracing_get_no_such_warning(caplog):
    f = jarp.filter_jit(lambda x, k: 0)
    for i in range(12):
        f(jax.ShapeDtypeStruct((i,), "f4"), i)
        f(None, str(i))
    assert not caplog.records


class Client(eqx.Module):
    token: object = eqx.field(repr=False)
    headers: dict = jarp.static(repr=False, default_factory=dict)


@pytest.mark.parametrize(
    "client",
    [
        lambda secret: Client(secret),
        lambda secret: Client([secret]),
        lambda secret: Client({secret: "a"}),
        lambda secret: Client(None, {secret: secret}),
    ],
)
def test_no_log_warning_or_error_shows_a_hidden_field(client, caplog):
    first, second = client("secret-1"), client("secret-2")
    f = jarp.filter_jit(lambda client: 0)
    with jarp.options(explain_retrace=True):
        f(first), f(second)
    with pytest.raises(TypeError) as compiled:
        f.lower(first).compile()(second)
    with pytest.warns(jarp.FallbackWarning) as warned:  # noqa: PT031
        lax.cond(True, lambda: first, lambda: second)
        lax.fori_loop(0, 1, lambda i, client: second, first)
    with pytest.raises(TypeError) as stacked:
        lax.map(lambda i: [first, second][i], jnp.arange(2))
    texts = [caplog.text, compiled.value, stacked.value, *(w.message for w in warned)]
    for text in map(str, texts):
        assert "in a hidden field" in text
        assert "secret" not in text


def test_a_hidden_number_or_unhashable_value_is_not_shown(caplog):
    f = jarp.filter_jit(lambda client: 0)
    for pin in range(987650, 987660):
        f(Client(pin))
    assert "98765" not in caplog.text
    with pytest.raises(TypeError, match=r"client\.token is neither") as caught:
        f(Client({"secret": {"secret"}}))
    assert "secret" not in str(caught.value)


class Report(eqx.Module):
    text: object = jarp.static()


TEXTS = {
    "leaf": lambda x: f"loss {x}",
    "key": lambda x: {f"loss {x}": None},
    "static field": lambda x: Report([f"loss {x}"]),
}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
class TestTracerInText:
    @pytest.mark.parametrize(
        "call",
        [
            lambda f, x: jarp.fallback_jit(f)(x),
            lambda f, x: lax.cond(True, f, f, x),
            lambda f, x: lax.scan(lambda c, x: (c, f(x)), 0, x[None])[1],
            lambda f, x: lax.map(f, x[None]),
        ],
    )
    def test_falls_back_or_raises_under_an_outer_jit(self, text, call):
        with pytest.warns(jarp.FallbackWarning, match="formatted into a string"):
            assert call(text, jnp.ones(())) == text(1.0)
        with pytest.raises(TypeError, match="formatted into a string"):
            jax.jit(lambda x: call(text, x) and 0)(1.0)

    @pytest.mark.parametrize(
        "transform",
        [
            jarp.filter_jit,
            jarp.filtered(jax.jit),
            jarp.filtered(jax.vmap),
            jarp.composite(name="test.text"),
            lambda f: jarp.trace.patch(
                lambda x: f(jarp.trace.checkpoint(x, key="h")), {"h": lambda h, n: h}
            ),
        ],
    )
    def test_is_an_error_where_nothing_falls_back(self, text, transform):
        with pytest.raises(TypeError, match="formatted into a string"):
            transform(text)(jnp.ones(1))


def test_jax_names_the_branches_whose_shapes_differ():
    def short(arg1, *rest):
        return {"x": arg1[:1], "tag": "a"}

    def long(*args):
        return {"x": args[0], "tag": "a"}

    with pytest.raises(TypeError, match=r"at path \.x has type float32\[1\]") as caught:
        lax.cond(True, short, long, jnp.ones(2), 0)
    assert f"true_fun is short at {__file__}" in str(caught.value)
