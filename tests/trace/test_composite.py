import copy
import enum
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest
from support import assert_same, compilations

import jarp_eqx as jarp

X = jnp.array([0.1, 0.5, 1.0])


def markers(fn, *args):
    return re.findall(r"stablehlo\.composite (.*)", jax.jit(fn).lower(*args).as_text())


@jarp.composite(name="test.total", version=3)
def total(x, axis, *, dtype=None, label="sum"):
    return x.sum(axis, dtype=dtype)


def test_metadata_stays_concrete_and_becomes_attributes():
    assert total(jnp.ones((2, 3)), 1).tolist() == [3, 3]
    (marker,) = markers(lambda x: total(x, axis=0), X)
    assert marker.startswith('"test.total" %arg0 {')
    assert 'composite_attributes = {axis = 0 : i64, label = "sum"}' in marker
    assert "version = 3" in marker


class Mode(enum.Enum):
    FAST = 1


def test_mixed_trees_in_and_out():
    def apply(layer, x, options, axes):
        return {"y": layer(x), "name": layer.name}

    op = jarp.composite(apply, name="test.apply")
    options = {"mode": Mode.FAST, "dtype": jnp.float32, "big": 2**70, "skip": None}
    args = models.layer(), X, options, (0, None, [1.5])
    assert_same(op(*args), apply(*args), rtol=1e-6)
    (marker,) = markers(lambda layer, x: op(layer, x, *args[2:])["y"], *args[:2])
    assert "%arg0, %arg1, %arg2 {" in marker
    for text in ['layer.name = "layer"', 'layer.activation = "relu"', 'mode = "FAST"']:
        assert text in marker
    assert "skip" not in marker


@pytest.mark.parametrize(
    "hidden",
    [
        jarp.static(repr=False),
        eqx.field(repr=False),
        eqx.field(repr=False, static=True),
    ],
)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: [x, X]])
def test_a_hidden_field_is_no_attribute(hidden, wrap):
    class Client(jarp.Module):
        host: str = jarp.static()
        token: str = copy.copy(hidden)

    op = jarp.composite(lambda client, x: -x, name="test.hidden")
    traced = jax.jit(lambda x: op(wrap(Client("here", "s3cret")), x)).trace(X)
    for text in (str(traced.jaxpr), traced.lower().as_text()):
        assert "here" in text
        assert "s3cret" not in text


def scan_over(f):
    return lambda x: jax.lax.scan(lambda c, y: (c + f(y), f(c)), 0.0, x)


def summed(f):
    return lambda x: f(x).sum()


TRANSFORMS = {
    "grad": lambda f: jax.grad(summed(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "hessian": lambda f: jax.hessian(summed(f)),
    "vmap": jax.vmap,
    "vmap of grad": lambda f: jax.vmap(jax.grad(f)),
    "grad of jit": lambda f: jax.grad(summed(jax.jit(f))),
    "scan": scan_over,
    "grad of scan": lambda f: jax.grad(lambda x: scan_over(f)(x)[0]),
    "remat": jax.checkpoint,
    "grad of remat": lambda f: jax.grad(summed(jax.checkpoint(f))),
}
tan = jarp.composite(lambda x: jnp.sin(x) / jnp.cos(x), name="test.tan")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_give_the_values_of_tan(transform, wrap):
    assert_same(wrap(transform(tan))(X), transform(jnp.tan)(X), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "survives"),
    [("scan", True), ("remat", True), ("grad", False), ("jvp", False), ("vmap", False)],
)
def test_when_the_marker_survives(name, survives):
    assert bool(markers(TRANSFORMS[name](tan), X)) == survives


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_closing_over_traced_values(transform):
    def f(x):
        return jarp.composite(lambda y: x * jnp.sin(y), name="test.closure")(2 * x)

    with jax.checking_leaks():
        results = transform(f)(X), jax.jit(transform(f))(X)
    assert_same(results, (transform(lambda x: x * jnp.sin(2 * x))(X),) * 2, rtol=1e-5)
    assert markers(f, X)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        lambda f: jax.checkpoint(jax.jit(f)),
        lambda f: lambda x: jax.lax.cond(X[0] > 0, f, f, x),
        lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=1)[0],
    ],
)
def test_transposition(wrap):
    scale = jarp.composite(lambda k, x: k * x[::-1], name="test.scale")
    linear = wrap(lambda x: scale(X, x))
    expected = ((X * X)[::-1],)
    assert_same(jax.linear_transpose(linear, X)(X), expected)
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], linear(tangents[0])))
    assert_same(jax.vjp(identity, X)[1](X), expected)


def test_custom_derivatives_integers_and_unbatched_results():
    @jax.custom_vjp
    def clip(x):
        return x

    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    op = jarp.composite(lambda x, n: (clip(x) * 5, n + 1), name="test.mixed")
    n = jnp.array(1)
    assert jax.grad(lambda x: op(x, n)[0])(1.0) == 1
    assert jax.vmap(op, (0, None), (0, None))(X, n)[1] == 2


def test_a_second_eager_call_compiles_nothing():
    op = jarp.composite(lambda x, k: x * k, name="test.count")
    op(X, 2)
    with compilations() as seen:
        op(X, 2), op(X, k=2)
    assert not seen


def test_effects_errors_and_disable_jit():
    op = jarp.composite(lambda x: jarp.trace.checkpoint(x, key="x"), name="test.spy")
    with jarp.trace.collect() as got:
        jax.jit(op)(1.0)
    assert got == {"x": [1]}
    guard = jarp.composite(
        lambda x: eqx.error_if(x, x < 0, "negative"), name="test.guard"
    )
    with pytest.raises(eqx.EquinoxRuntimeError, match="negative"):
        jarp.filter_jit(guard)(-X[0])
    with jax.disable_jit():
        assert jarp.composite(float, name="test.float")(X[2]) == 1


@pytest.mark.parametrize("name", ["plain", "", ".a", "a.", "a b.c", "_a.b", None])
def test_a_name_needs_a_namespace(name):
    with pytest.raises(ValueError, match="dotted namespace"):
        jarp.composite(name=name)


def test_other_bad_arguments():
    with pytest.raises(ValueError, match="version"):
        jarp.composite(name="a.b", version="1")
    with pytest.raises(TypeError, match="takes a function"):
        jarp.composite("a.b", name="a.b")
