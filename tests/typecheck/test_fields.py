"""Axes that a call shares with the fields of its modules."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jaxtyping import Array, Float, Int, PyTree, TypeCheckError

import jarp_eqx as jarp

shared = jarp.typed(share_axes=True)


class Rod(jarp.Module):
    x: Float[Array, " n"] = jarp.array()
    k: Float[Array, ""] = jarp.array(default=1.0)
    damping: float = 0.5

    @shared
    def moved(self, by: Float[Array, " n"], keep: int | None = None) -> Self:
        return Rod((self.x + by)[:keep])


def rod(n):
    return Rod(jnp.ones(n))


def work(rod: Rod, force: Float[Array, " n"]) -> Float[Array, ""]:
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
        (Rod | None, lambda r: r, ""),
        (Rod | str, lambda r: r, ""),
        (eqx.Module, lambda r: r, ""),
        (list[Rod], lambda r: [rod(2), r], r"\[1\]"),
        (PyTree[Rod], lambda r: {"a": r}, r"\['a'\]"),
    ],
)
def test_modules_in_unions_and_containers(hint, wrap, path):
    @shared
    def f(first: Rod, second: hint): ...

    f(rod(2), wrap(rod(2)))
    with pytest.raises(TypeCheckError, match=rf"second{path}\.x.*first\.x"):
        f(rod(2), wrap(rod(3)))


def test_nested_modules_keep_their_own_names():
    class Truss(jarp.Module):
        rods: list[Rod]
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
    rods = eqx.filter_vmap(Rod)(jnp.ones((3, 3)))
    with pytest.raises(TypeCheckError, match=r"rod\.x.*jarp\.Batch\[Rod, 'b'\]"):
        shared(work)(rods, jnp.ones(3))
    assert eqx.filter_vmap(shared(work))(rods, jnp.ones((3, 3))).tolist() == [3] * 3


def test_a_constructor_whose_fields_are_not_set_yet():
    class Padded(jarp.Module):
        x: Float[Array, " m"] = jarp.array()

        @shared
        def __init__(self, rod: Rod, x: Float[Array, " n"]):
            self.x = jnp.pad(x, 1)

    assert Padded(rod(2), jnp.ones(2)).x.shape == (4,)
    with pytest.raises(TypeCheckError, match="argument x"):
        Padded(rod(2), jnp.ones(3))
