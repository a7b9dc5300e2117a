import dataclasses
import gc
import pickle
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, primitives

import jarp_eqx as jarp

RUNS = []
ONE = jnp.ones(())


@jarp.define
class Material:
    density: jax.Array = jarp.array(default=2.0)


@jarp.define
class Rod:
    lengths: object = jarp.auto(default=jnp.ones(3))
    material: Material = jarp.field(factory=Material)
    factors: list[int] = jarp.static(default=[1])

    @jarp.derived
    def mass(self):
        RUNS.append(None)
        return self.material.density * self.lengths.sum() * sum(self.factors)


@pytest.fixture(autouse=True)
def count_from_zero():
    RUNS.clear()


def test_it_is_computed_once_and_is_no_part_of_the_object():
    rod = Rod()
    assert (rod.mass, rod.mass, len(RUNS)) == (6, 6, 1)
    assert_same(rod, Rod())
    assert rod == Rod()
    assert pickle.dumps(rod) == pickle.dumps(Rod())
    with pytest.raises(AttributeError, match=r"Rod\.mass is derived"):
        rod.mass = 1


def test_it_follows_every_kind_of_change():
    rod = Rod(np.ones(3, "f4"))
    assert (rod.mass, jarp.replace(rod, {"material.density": 5.0}).mass) == (6, 15)
    rod.material.density = 1.0
    assert rod.mass == 3
    rod.factors.append(1)
    assert rod.mass == 6
    rod.lengths[0] = 2
    assert rod.mass == 8
    rod.lengths = jnp.ones(1)
    assert rod.mass == 2
    rod.mass.delete()  # as donation does
    assert rod.mass == 2


def holding(value, marker, read):
    class Holder(eqx.Module):
        x: object = marker()
        result = jarp.derived(lambda self: RUNS.append(None) or read(self.x))

    return Holder(value)


@pytest.mark.parametrize(
    ("marker", "item"), [(eqx.field, ONE), (jarp.array, ONE), (jarp.static, 1)]
)
def test_it_follows_the_order_of_a_dict(marker, item):
    holder = holding([{"a": item, "b": item}], marker, lambda x: "".join(x[0]))
    assert (holder.result, holder.result, len(RUNS)) == ("ab", "ab", 1)
    holder.x[0]["a"] = holder.x[0].pop("a")
    assert holder.result == "ba"


@dataclasses.dataclass
class Noted:
    note: float = dataclasses.field(compare=False)


@pytest.mark.parametrize(
    "marker", [jarp.static, jarp.auto, eqx.field, lambda: eqx.field(static=True)]
)
def test_it_follows_a_field_that_is_not_compared(marker):
    holder = holding(Noted(1.0), marker, lambda x: x.note)
    assert (holder.result, holder.result, len(RUNS)) == (1, 1, 1)
    holder.x.note = 3.0
    assert holder.result == 3


def test_under_transforms_it_is_right_and_traced_once():
    rod = Rod()
    assert rod.mass == 6
    assert jax.grad(lambda r: r.mass)(rod).material.density == 3
    batch = jarp.tree.stack([rod, Rod(jnp.zeros(3))])
    assert jax.vmap(lambda r: r.mass)(batch).tolist() == [6, 0]
    assert primitives(lambda r: r.mass + r.mass, rod).count("reduce_sum") == 1


def in_a_loop_and_after(rod):
    return jax.lax.fori_loop(0, 2, lambda i, total: total + rod.mass, 0.0) + rod.mass


@pytest.mark.parametrize(
    "call",
    [
        in_a_loop_and_after,
        jax.jit(in_a_loop_and_after),
        lambda rod: jax.jit(lambda: 3 * rod.mass)(),
        lambda rod: jax.value_and_grad(in_a_loop_and_after)(rod)[0],
        lambda rod: jax.vmap(in_a_loop_and_after)(jarp.tree.stack([rod]))[0],
    ],
)
def test_no_tracer_outlives_its_trace(call):
    rod = Rod()
    with jax.checking_leaks():
        assert call(rod) == 18
    assert rod.mass == 6


def test_it_dies_with_the_object_and_works_in_a_plain_module():
    class Plain(eqx.Module):
        x: jax.Array

        @jarp.derived
        def double(self):
            return 2 * self.x

    plain = Plain(jnp.ones(1))
    alive = weakref.ref(plain.double)
    assert alive() is plain.double
    del plain
    gc.collect()
    assert alive() is None


class Custom(eqx.Module):
    x: jax.Array
    compute: object = eqx.field(static=True)

    @jarp.derived
    def value(self):
        return self.compute(self)


def counting(self):
    count = jax.new_ref(0)
    jax.lax.fori_loop(0, 5, lambda i, _: count.__setitem__(..., count[...] + 1), None)
    return eqx.error_if(count[...], self.x < 0, "negative")


def test_effects_and_branches_run_as_in_a_method():
    assert Custom(jnp.ones(()), counting).value == 5
    custom = Custom(ONE, counting)
    assert jax.jit(lambda: custom.value)() == 5


def test_trace_tools_see_it_and_leave_nothing_in_it():
    custom = Custom(ONE, lambda self: jarp.trace.checkpoint(2 * self.x, key="h"))
    with jarp.trace.inject(values={"h": [9.0]}):
        assert custom.value == 9
    assert custom.value == 2
    assert jarp.trace.capture(lambda c: c.value)(custom)[1]["h"] == 2


def test_a_value_that_refers_to_the_object_is_kept_and_freed():
    custom = Custom(ONE, lambda self: lambda z: self.x * z)
    assert custom.value is custom.value
    with jax.checking_leaks():
        assert jax.jit(lambda c: c.value(3))(custom) == 3
    alive = weakref.ref(custom)
    del custom
    gc.collect()
    assert alive() is None


def test_it_follows_a_ref():
    custom = Custom(jax.new_ref(1), lambda self: self.x[...])
    assert custom.value == 1
    custom.x[...] = 2
    assert custom.value == 2


def test_it_needs_a_pytree():
    class Opaque:
        value = jarp.derived(lambda self: 1)

    with pytest.raises(TypeError, match="needs a PyTree"):
        Opaque().value  # noqa: B018


@pytest.mark.parametrize("marker", [jarp.static, jarp.array])
def test_a_change_that_would_leave_an_init_false_field_stale_is_refused(marker):
    @jarp.define
    class Mesh:
        x: jax.Array = jarp.array()
        n: object = marker(init=False)

        def __post_init__(self):
            self.n = len(self.x)

    mesh, longer = Mesh([1.0, 2.0]), jnp.ones(4)
    for change in (
        lambda: jarp.replace(mesh, x=longer),
        lambda: jarp.replace([mesh], {"0.x": longer}),
        lambda: setattr(mesh, "x", longer),
    ):
        with pytest.raises(ValueError, match=r"Mesh\.n is init=False.*jarp\.derived"):
            change()
    assert (len(mesh.x), mesh.n) == (2, 2)
    assert jarp.replace(mesh, x=longer, n=4).n == 4


def test_an_init_false_field_that_no_code_computes_is_kept():
    class Counter(jarp.Module):
        x: jax.Array = jarp.array()
        calls: int = jarp.static(init=False, default=0)

    assert jarp.replace(jarp.replace(Counter(1.0), calls=3), x=2.0).calls == 3


@pytest.mark.parametrize(
    ("make", "spoil", "read"),
    [
        (lambda: [1], lambda v: v.append(2), sum),
        (lambda: {"k": {1}}, lambda v: v["k"].add(2), lambda v: sum(v["k"])),
        (lambda: np.ones(1), lambda v: v.fill(5), np.sum),
        (lambda: np.eye(1, 100_000), lambda v: v.fill(5), np.sum),
        (
            lambda: Material(1.0),
            lambda v: setattr(v, "density", 5.0),
            lambda v: v.density,
        ),
        (
            lambda: types.SimpleNamespace(k=1),
            lambda v: setattr(v, "k", 5),
            lambda v: v.k,
        ),
        pytest.param(
            *(lambda: iter([1]), list, sum),
            marks=pytest.mark.filterwarnings("ignore:Python iterable"),
        ),
    ],
)
def test_changing_a_value_does_not_change_the_next_read(make, spoil, read):
    class Source(jarp.Module):
        value = jarp.derived(lambda self: make())

    source = Source()
    spoil(source.value)
    assert read(source.value) == 1


def test_a_value_does_not_outlive_the_64_bit_setting():
    class Source(jarp.Module):
        third = jarp.derived(lambda self: jnp.ones(()) / 3)

    source = Source()
    assert source.third.dtype == "float32"
    with jax.enable_x64():
        assert source.third.dtype == "float64"
    assert source.third.dtype == "float32"


@pytest.mark.parametrize("make", [lambda k: lambda x: k * x, lambda k: lambda x: k])
def test_a_field_is_a_function_that_closes_over_a_tracer(make):
    class Source(jarp.Module):
        x: jax.Array = jarp.array()
        f: object = jarp.auto()
        y = jarp.derived(lambda self: self.f(self.x))

    one = jnp.ones(())

    def twice(k):
        source = Source(one, make(k))
        return source.y + source.y

    assert jax.value_and_grad(twice)(3.0) == (6, 2)
    assert jax.vmap(twice)(jnp.arange(2.0)).tolist() == [0, 2]
    assert jax.jit(twice)(3.0) == 6
