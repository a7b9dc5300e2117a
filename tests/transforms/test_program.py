"""The one cache: it never answers for another call, and leaves users' objects alone."""

import dataclasses
import functools
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest
from support import counted, frees

import jarp_eqx as jarp
from jarp_eqx import lax

ONE = jnp.ones(())


class Config:
    def __init__(self, n, label=""):
        self.n, self.label = n, label

    def __eq__(self, other):
        return isinstance(other, Config) and self.n == other.n

    def __hash__(self):
        return hash(self.n)


class Length(float):
    def __new__(cls, value, unit):
        self = super().__new__(cls, value)
        self.unit = unit
        return self

    def __eq__(self, other):
        return float(self) == float(other) and self.unit == other.unit

    __hash__ = float.__hash__


def overridden(f):
    identity = jarp.composite(lambda x: x, name="test.identity")
    jitted = jax.jit(identity)

    def call(x, value):
        with jarp.trace.override("test.identity", jarp.partial(f, value=value)):
            return jitted(x)

    return call


def in_a_loop(f):
    def body(i, carry):
        return f(carry[0], carry[1].args[0]), carry[1]

    # Inside a module, a number is metadata.
    return lambda x, value: lax.fori_loop(0, 1, body, (x, jarp.partial(f, value)))[0]


def in_a_field(name, jit):
    def wrap(f):
        jitted, held = jit(lambda x, plain: f(x, getattr(plain, name))), {}

        def call(x, value):
            held.setdefault(id(value), models.Plain(**{name: value}))
            return jitted(x, held[id(value)])

        return call

    return wrap


ENTRY_POINTS = {
    "filter_jit": jarp.filter_jit,
    "fallback_jit": jarp.fallback_jit,
    "filtered": jarp.filtered(jax.jit),
    "composite": jarp.composite(name="test.scale"),
    "override": overridden,
    "fori_loop": in_a_loop,
    "static()": in_a_field("meta", jarp.filter_jit),
    "auto() under jax.jit": in_a_field("either", jax.jit),
}


@pytest.mark.parametrize("wrap", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
class TestNeverCoarserThanEquality:
    def test_an_object_whose_hash_changes(self, wrap):
        f, config = wrap(lambda x, value: x * value.n), Config(1)
        assert [f(ONE, config), f(ONE, config)] == [1, 1]
        config.n = 2
        assert [f(ONE, config), f(ONE, Config(2)), f(ONE, Config(1))] == [2, 2, 1]

    def test_a_float_with_its_own_equality(self, wrap):
        f = wrap(lambda x, value: x * {"m": 1, "km": 1000}[value.unit])
        assert [f(ONE, Length(2, unit)) for unit in ("m", "m", "km")] == [1, 1, 1000]


def test_a_new_trace_sees_the_objects_of_its_own_call_and_returns_them():
    f = jarp.filter_jit(lambda x, config: (config.label + "!", config))
    first, second = Config(1, "a"), Config(1, "b")
    assert f(ONE, first)[0] == "a!"
    assert f(ONE, second)[1] is second
    assert f(jnp.ones(2), second)[0] == "b!"


@pytest.mark.parametrize(
    "call",
    [
        lambda f: lax.map(f, jnp.ones(1))[0],
        lambda f: lax.map(f, jnp.ones(1), batch_size=1)[0],
        lambda f: lax.switch(0, [f], ONE),
        lambda f: lax.cond(True, ONE, f, ONE, f),
        lambda f: jarp.composite(f, name="test.global")(ONE),
    ],
)
def test_never_staler_than_jax(call):
    def f(x):
        return x * k

    for k in (2, 3):
        assert call(f) == k


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Picky:
    """Its constructor, which unflatten calls, takes no stand-in."""

    a: jax.Array
    name: str

    def __post_init__(self):
        self.total, self.size, self.title = self.a.sum(), self.a.shape[0], self.name[0]


def total(picky):
    return picky.total


def marked_twice(picky):
    for _ in range(2):
        picky = jarp.trace.checkpoint(picky, key="p")
    return picky.total


def injected(picky):
    with jarp.trace.inject(values={"p": [picky]}):
        return marked_twice(Picky(0 * picky.a, picky.name))


@pytest.mark.parametrize(
    "call",
    [
        jarp.filter_jit(total),
        jarp.filter_jit(total, donate="all"),
        jarp.fallback_jit(total),
        jarp.composite(total, name="test.total"),
        lambda p: jarp.filter_jit(total).lower(p).compile()(p),
        lambda p: jarp.filtered(jax.jit)(jarp.partial(total, p))(),
        lambda p: lax.cond(True, total, total, p),
        lambda p: lax.fori_loop(0, 2, lambda i, p: p, p).total,
        lambda p: lax.scan(lambda p, _: (p, p), p, length=1)[1].total,
        lambda p: jax.jit(lambda *h: jarp.tree.combine(*h).total)(
            *jarp.tree.partition(p)
        ),
        lambda p: len({jarp.ravel(p)[1], jarp.ravel(p)[1]}) + 2,
        lambda p: jarp.ravel(p)[1].ravel(p).sum(),
        lambda p: jarp.ravel(p)[1].slices["a"].stop,
        lambda p: jarp.ravel(p)[1].broadcast(1.0).sum(),
        lambda p: jarp.tree.unstack(jarp.tree.stack([p]))[0].total,
        lambda p: jarp.load_state_dict(p, jarp.state_dict(p)).total,
        lambda p: jarp.trace.capture(marked_twice)(p)[0],
        lambda p: jarp.trace.patch(marked_twice, {"p": lambda p, n: p})(p),
        injected,
    ],
)
def test_a_node_is_rebuilt_only_with_its_arrays_or_tracers(call):
    with jarp.options(explain_retrace=True):
        assert [call(Picky(jnp.ones(3), name)) for name in "aab"] == [3, 3, 3]


def test_errors_about_such_a_node_are_still_ours():
    a, b = Picky(jnp.ones(3), "a"), Picky(jnp.ones(3), "b")
    with pytest.warns(jarp.FallbackWarning, match="name: metadata differs"):
        lax.cond(True, lambda: a, lambda: b)
    with pytest.raises(ValueError, match="structure differs"):
        jarp.ravel([a])[1].ravel((a,))
    with pytest.raises(TypeError, match=r"picky\.name: metadata differs"):
        jarp.filter_jit(total).lower(a).compile()(b)


@pytest.mark.parametrize("transform", [jax.vmap, jax.jit, jax.checkpoint])
def test_filtered_keeps_no_old_arrays_of_a_module(transform):
    @jarp.define
    class Model:
        w: jax.Array = jarp.array()

        def __call__(self, x):
            return self.w * x

    model, old = Model(0.0), []
    g = jarp.filtered(transform)(model)
    for step in range(1, 201 if transform is jax.vmap else 6):
        old.append(weakref.ref(model.w))
        model.w = model.w + 1
        assert g(jnp.ones(2)).tolist() == [step, step]
    gc.collect()
    assert sum(reference() is not None for reference in old) <= 1


def test_a_custom_rule_that_runs_after_the_call_finds_its_metadata():
    def halving_gradient(fn):
        rule = jax.custom_vjp(fn)
        rule.defvjp(lambda *xs: (fn(*xs), None), lambda _, g: (g / 2, None))
        return rule

    def scale(x, k):
        return x * k

    f = jax.jit(lambda x: jarp.filtered(halving_gradient)(scale)(x, 3))
    assert f(ONE) == 3
    assert jax.value_and_grad(f)(ONE) == (3, 0.5)


def test_an_entry_whose_key_changed_can_still_be_dropped():
    def call(data):
        config = Config(1)
        jarp.filter_jit(lambda c: data * c.n)(config)
        config.n = 2

    assert frees(call)


def test_unused_donations_warn_only_if_asked():
    body = counted(lambda x: x.sum())
    assert jarp.filter_jit(body, donate="all")(jnp.ones(2)) == 2
    with pytest.warns(UserWarning, match="not usable"):
        jarp.filter_jit(body, donate="warn")(jnp.ones(2))


def test_a_donating_call_still_reports_error_if():
    f = jarp.filter_jit(lambda x: eqx.error_if(x, x < 0, "negative"), donate="all")
    with pytest.raises(eqx.EquinoxRuntimeError, match="negative"):
        f(jnp.array(-1))


class Listed(eqx.Module):
    x: jax.Array
    k: list = eqx.field(static=True)


def scaled(m):
    return m.x.sum() * m.k[0], m


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("changed", [2, 1.0])
@pytest.mark.parametrize(
    "transform",
    [
        jarp.filter_jit,
        jarp.fallback_jit,
        lambda f: lambda m: jarp.cond(True, f, f, m),
    ],
)
def test_a_list_in_an_earlier_calls_static_field_is_changed(transform, changed, size):
    f, k = transform(functools.partial(scaled)), [1]
    for _ in range(2):
        f(Listed(jnp.ones(1), k))
    k[0] = changed
    total, module = f(Listed(jnp.ones(size), [1]))
    assert (total, repr(module.k)) == (size, "[1]")
    assert f(Listed(jnp.ones(size), k))[0] == size * changed


@dataclasses.dataclass(frozen=True)
class HashedOnly:
    k: int = dataclasses.field(compare=False, hash=True)


@dataclasses.dataclass(frozen=True)
class HashedByHand:
    k: int = dataclasses.field(compare=False)

    def __hash__(self):
        return self.k


@pytest.mark.parametrize("cls", [HashedOnly, HashedByHand])
def test_metadata_that_only_its_hash_tells_apart(cls):
    f = counted(lambda x, c: x * c.k)
    assert [jarp.filter_jit(f)(jnp.ones(()), cls(k)) for k in (2, 3, 2)] == [2, 3, 2]
    assert len(f.calls) == 2
