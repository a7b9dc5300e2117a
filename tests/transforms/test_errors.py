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
    frames = traceback.extract_tb(caught.tb)
    assert sum("src/jarp_eqx" in frame.filename for frame in frames) <= 3
    assert fn.__name__ in [frame.name for frame in frames]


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
