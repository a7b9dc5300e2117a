import pickle
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import Array, Float, Int, PyTree, TypeCheckError, jaxtyped
from support import compilations

import jarp_eqx as jarp
from jarp_eqx import Batch

shared = jarp.typed(share_axes=True)


class Bar(jarp.Module):
    x: Float[Array, " n"] = jarp.array()
    k: Float[Array, ""] = jarp.array(default=1.0)
    damping: float = 0.5

    @shared
    def moved(self, by: Float[Array, " n"], keep: int | None = None) -> Self:
        return Bar((self.x + by)[:keep])


def rod(n):
    return Bar(jnp.ones(n))


def work(rod: Bar, force: Float[Array, " n"]) -> Float[Array, ""]:
    return jnp.sum(rod.x * force)


def test_the_error_names_the_field_and_the_argument():
    assert shared(work)(rod(5), jnp.ones(5)) == 5
    message = r"force: expected Float\[Array, 'n'\].* of 5, set by argument rod\.x\."
    with pytest.raises(TypeCheckError, match=message):
        shared(work)(rod(5), jnp.ones(1))


def test_both_sides_are_named_in_the_other_order():
    @shared
    def f(other: Float[Array, " m"], force: Float[Array, " n"], rod): ...

    message = r"rod\.x: expected Float\[Array, 'n'\].*\(5,\).* set by argument force"
    with pytest.raises(TypeCheckError, match=message):
        f(jnp.ones(1), jnp.ones(1), rod(5))


def test_plain_typed_shares_nothing():
    assert jarp.typed(work)(rod(5), jnp.ones(1)) == 5
    assert jarp.typed()(work)(rod(5), jnp.ones(1)) == 5


def test_self_and_the_result():
    assert rod(3).moved(jnp.ones(3)).x.tolist() == [2, 2, 2]
    with pytest.raises(TypeCheckError, match=r"argument by.*set by argument self\.x"):
        rod(3).moved(jnp.ones(1))
    with pytest.raises(TypeCheckError, match=r"return value\.x.*argument self\.x"):
        rod(3).moved(jnp.ones(3), keep=2)


@pytest.mark.parametrize(
    ("hint", "wrap", "path"),
    [
        (Bar | None, lambda r: r, ""),
        (Bar | str, lambda r: r, ""),
        (eqx.Module, lambda r: r, ""),
        (list[Bar], lambda r: [rod(2), r], r"\.1"),
        (PyTree[Bar], lambda r: {"a": r}, r"\.a"),
    ],
)
def test_modules_in_unions_and_containers(hint, wrap, path):
    @shared
    def f(first: Bar, second: hint): ...

    f(rod(2), wrap(rod(2)))
    with pytest.raises(TypeCheckError, match=rf"second{path}\.x.*first\.x"):
        f(rod(2), wrap(rod(3)))


def test_nested_modules_keep_their_own_names():
    class Truss(jarp.Module):
        rods: list[Bar]
        loads: Float[Array, " n"] = jarp.array()

    @shared
    def f(truss: Truss, x: Float[Array, " n"]): ...

    truss = Truss([rod(4), rod(5)], [1.0, 2.0])
    f(truss, jnp.ones(2))
    with pytest.raises(TypeCheckError, match=r"truss\.loads"):
        f(truss, jnp.ones(4))


def test_a_field_reads_its_own_module_and_an_argument_the_call():
    class Grid(eqx.Module):
        size: int = jarp.static()
        cells: Float[Array, "{size} {self.size} d"] = jarp.array()
        weights: PyTree[Float[Array, " w"]] = jarp.array()

    @shared
    def f(grid: Grid, size: int, x: Float[Array, "{size} d+1 w"]): ...

    grid = Grid(2, jnp.ones((2, 2, 3)), {"a": jnp.ones(5)})
    f(grid, 7, jnp.ones((7, 4, 5)))
    for shape, setter in [((7, 3, 5), "cells"), ((7, 4, 6), "weights")]:
        with pytest.raises(TypeCheckError, match=rf"set by argument grid\.{setter}"):
            f(grid, 7, jnp.ones(shape))


def test_what_transforms_put_in_fields_is_accepted():
    class Mesh(jarp.Module):
        x: Float[Array, " n"] = jarp.array()
        cells: Int[Array, " c"] = jarp.array()

    @shared
    def step(mesh: Mesh, grads: Mesh, layer: eqx.nn.Linear): ...

    mesh = Mesh([1.0, 2.0], [0])
    grads = jarp.filter_grad(lambda m: m.x.sum())(mesh)
    assert grads.cells is None
    step(mesh, grads, eqx.nn.Linear(2, 2, key=jax.random.key(0)))
    with jax.checking_leaks():  # `damping` is a tracer here
        assert jax.jit(shared(work))(rod(2), jnp.ones(2)) == 2


def test_a_batch_for_a_plain_module_suggests_batch():
    rods = eqx.filter_vmap(Bar)(jnp.ones((3, 3)))
    with pytest.raises(TypeCheckError, match=r"rod\.x.*jarp\.Batch\[Bar, 'b'\]"):
        shared(work)(rods, jnp.ones(3))
    assert eqx.filter_vmap(shared(work))(rods, jnp.ones((3, 3))).tolist() == [3] * 3


def test_a_constructor_whose_fields_are_not_set_yet():
    class Padded(jarp.Module):
        x: Float[Array, " m"] = jarp.array()

        @shared
        def __init__(self, rod: Bar, x: Float[Array, " n"]):
            self.x = jnp.pad(x, 1)

    assert Padded(rod(2), jnp.ones(2)).x.shape == (4,)
    with pytest.raises(TypeCheckError, match="argument x"):
        Padded(rod(2), jnp.ones(3))


class Rod(jarp.Module):
    x: Float[Array, " n"] = jarp.array()
    k: Float[Array, ""] = jarp.array()
    name: str = jarp.static(default="rod")
    damping: float = 0.5

    @jarp.typed(share_axes=True)
    def tips(self: Batch[Self, " b"]) -> Float[Array, " b"]:
        return self.x[:, -1]


def with_shapes(x, k):
    with jarp.options(typecheck=False):
        return Rod(np.ones(x), np.ones(k))


def rods(*leading, n=5):
    return with_shapes((*leading, n), leading)


def checker(share_axes=False, **hints):
    names = {}
    exec(f"def f({', '.join(hints)}): ...", names)
    names["f"].__annotations__ = hints
    return jarp.typed(names["f"], share_axes=share_axes)


SHAPES = st.lists(st.integers(1, 2), max_size=3).map(tuple)


@settings(max_examples=200)
@given(
    st.sampled_from(["", "b", "a b", "b b", "2", "*b", "a *b", "#b", "b n"]),
    SHAPES,
    st.none() | SHAPES,
    st.none() | SHAPES,
)
def test_a_batch_is_its_fields_with_the_axes_written_in_front(axes, k, x, other):
    x, other = (*k, 2) if x is None else x, k if other is None else other
    shapes = {f"{axes} n": x, axes: k, f" {axes} ": other}
    with jaxtyped("context"):
        expected = all(
            isinstance(np.ones(shape), Float[np.ndarray, text])
            for text, shape in shapes.items()
        )
    f = checker(True, rods=Batch[Rod, axes], other=Float[np.ndarray, axes])
    try:
        f(with_shapes(x, k), np.ones(other))
    except TypeCheckError:
        assert not expected
    else:
        assert expected


def test_errors_name_the_array():
    f = checker(rods=Batch[Rod, "b"], weights=Float[Array, " b"])
    f(eqx.filter_vmap(Rod)(jnp.ones((3, 5)), jnp.ones(3)), jnp.ones(3))
    for value, message in [
        (rods(4), r"weights: .* of 4, set by argument rods\.x"),
        (rods(), r"rods\.k: expected the leading axes of Batch\[Rod, 'b'\].*stack"),
        (with_shapes((3, 5), (2,)), r"rods\.k: .* set by argument rods\.x"),
        (rods(3, 2), r"rods\.x: expected Float\[Array, 'n'\].*one member.*\(3,\)"),
        ([rods()] * 3, r"rods: expected Batch\[Rod, 'b'\], got \[Rod.*stack"),
    ]:
        with jax.checking_leaks(), pytest.raises(TypeCheckError, match=message):
            f(value, jnp.ones(3))


def test_the_members_axes_are_shared_only_on_request():
    hints = {"rods": Batch[Rod, "b"], "force": Float[Array, " n"]}
    checker(**hints)(rods(3), jnp.ones(1))
    checker(True, **hints)(rods(3), jnp.ones(5))
    with pytest.raises(TypeCheckError, match=r"force.*of 5, set by argument rods\.x"):
        checker(True, **hints)(rods(3), jnp.ones(1))
    assert rods(3).tips().shape == (3,)


@pytest.mark.parametrize("axes", ["_", "..."])
def test_unnamed_leading_axes_agree_within_the_batch(axes):
    f = checker(a=Batch[Rod, axes], b=Batch[Rod, axes])
    f(rods(2), rods(3))
    with pytest.raises(TypeCheckError, match=r"argument a\."):
        f(with_shapes((3, 5), (2,)), rods(3))


def test_a_batch_as_a_field():
    @jarp.define
    class Ensemble:
        members: Batch[Rod, " b"]
        weights: Float[Array, " b"] = jarp.array()
        grid: Float[Array, " n"] = jarp.array(default=[0.0])

    ensemble = Ensemble(rods(2), [0.5, 0.5])
    ensemble.members = rods(2, n=7)
    with pytest.raises(TypeCheckError, match=r"Ensemble\.weights.*Ensemble\.members"):
        Ensemble(rods(3), [0.5, 0.5])
    with pytest.raises(TypeCheckError, match=r"Ensemble\.members"):
        ensemble.members = rods(3)
    f = checker(True, x=Float[Array, " b"], ensemble=Ensemble)
    f(jnp.ones(2), ensemble)
    with pytest.raises(TypeCheckError, match=r"ensemble\.members\.x.*argument x"):
        f(jnp.ones(3), ensemble)
    many = eqx.filter_vmap(Ensemble)(rods(4, 2), jnp.ones((4, 2)))
    assert jarp.replace(many, members=rods(4, 2, n=1)).members.x.shape == (4, 2, 1)
    checker(many=Batch[Ensemble, "4"])(many)


@pytest.mark.parametrize("share_axes", [False, True])
@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Batch[Rod, "b"] | None, None, rods()),
        (Batch[Rod, "b"] | Batch[Rod, "a b"], rods(2, 3), rods()),
        (list[Batch[Rod, " b"]], [rods(2), rods(2)], [rods(2), rods(3)]),
        (PyTree[Batch[Rod, "b"]], [rods(2), rods(2)], [rods(2), rods(3)]),
        (Batch[Batch[Rod, "3"], "2"], rods(2, 3), rods(3, 2)),
        (Batch[tuple[Rod, Array], "b"], (rods(2), jnp.ones(2)), (rods(2), rods(2))),
        (Batch["Rod", "b"], rods(2), rods(2, 2)),
        (pickle.loads(pickle.dumps(Batch[Rod, "2"])), rods(2), rods(3)),
    ],
)
def test_batch_combines_with_other_hints(hint, good, bad, share_axes):
    def f(x: hint): ...

    f = jarp.typed(f, share_axes=share_axes)
    f(good)
    with pytest.raises(TypeCheckError, match="argument x"):
        f(bad)


def test_layers_that_declare_no_shapes():
    keys = jax.random.split(jax.random.key(0), 4)
    layers = eqx.filter_vmap(lambda key: eqx.nn.MLP(3, 3, 3, 1, key=key))(keys)
    for axes in ("b", "*b"):  # where "*b" ends, only `x` can tell
        f = checker(layers=Batch[eqx.nn.MLP, axes], x=Float[Array, f"{axes} 3"])
        f(layers, jnp.ones((4, 3)))
        with pytest.raises(TypeCheckError, match="set by argument"):
            f(layers, jnp.ones((5, 3)))


def test_numpy_fields_keys_and_axes_that_read_a_field():
    class Table(jarp.Module):
        size: int = jarp.static()
        rows: Float[np.ndarray, " {self.size}"]
        key: Array

    def tables(size):
        with jarp.options(typecheck=False):
            return Table(size, np.ones((3, 2)), jax.random.split(jax.random.key(0), 3))

    f = checker(tables=Batch[Table, "b"])
    f(tables(2))
    with pytest.raises(TypeCheckError, match=r"tables\.rows"):
        f(tables(3))


def test_checking_compiles_nothing_and_adds_nothing_to_a_program():
    batch, f = rods(7, n=11), checker(rods=Batch[Rod, "b"])
    with compilations() as seen:
        f(batch)
    assert seen == []
    assert eqx.filter_make_jaxpr(f)(batch)[0].eqns == []


@pytest.mark.parametrize("hint", [Float[Rod, " b"], Float[Rod, " b"] | None])
def test_a_module_as_an_array_type_suggests_batch(hint):
    with pytest.raises(TypeCheckError, match=r"jarp\.Batch\[Rod, 'b'\]"):
        checker(rods=hint)(rods(2))


def test_a_malformed_batch():
    for item in (Rod, (Rod, 3), (Rod, "a", "b")):
        with pytest.raises(TypeError, match=r"as in Batch\[Rod, 'b'\]"):
            Batch[item]
    with pytest.raises(ValueError, match="spaces, not commas"):
        Batch[Rod, "a,b"]
    with pytest.raises(TypeError, match="is an annotation"):
        Batch(rods())
