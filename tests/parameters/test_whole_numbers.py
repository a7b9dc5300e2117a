"""Writing `5` for `5.0` never gives a start that stays where it is."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import sparse
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Real, Shaped, UInt8

import jarp_eqx as jarp


def peak(centre, annotation=jax.Array, marker=jarp.array, **options):
    class Peak(eqx.Module):
        height: jax.Array = jarp.array()
        centre: annotation = marker(**options)

    return Peak(1.0, centre)


def optimize(model, **options):
    return jarp.optimizer(optax.sgd(0.1), **options).init(model)


FIXES = r"centre\S* is .?int.*5\.0.*Int\[.*trainable=False.*exclude="


@pytest.mark.parametrize("call", [jarp.parameters, optimize])
@pytest.mark.parametrize("wrap", [lambda f: f, jarp.filter_jit, eqx.filter_vmap])
def test_the_error_gives_both_fixes(call, wrap):
    with pytest.raises(TypeError, match=FIXES):
        wrap(call)(jarp.tree.stack([peak(5)] * 2))


@pytest.mark.parametrize(
    ("centre", "annotation"),
    [
        (np.uint8(5), object),
        ([5, 6], "jax.Array"),
        (5, ArrayLike),
        (5, Real[Array, ""]),
        (5, Shaped[Array, ""]),
        (jnp.array(5), Float[Array, ""]),
        ({1: 5.0, 2: 5}, dict[int, Array]),
        (jax.ShapeDtypeStruct((), "i4"), Array),
    ],
)
def test_allowing_integers_is_not_asking_for_them(centre, annotation):
    with pytest.raises(TypeError, match=FIXES):
        jarp.parameters(peak(centre, annotation))


@pytest.mark.parametrize(
    "options",
    [
        {"select": "centre"},
        {"select": eqx.is_inexact_array},
        {"select": iter(["*"]), "exclude": iter(["height"])},
        {"exclude": "centre[0]"},
        {"bounds": {"centre": (0, 9)}},
    ],
)
def test_whatever_would_choose_floats_there(options):
    with pytest.raises(TypeError, match=FIXES):
        jarp.parameters(peak([5, 6]), **options)


@pytest.mark.parametrize(
    "model",
    [
        peak(5, Int[Array, ""]),
        peak(5, "Int[Array, ''] | None"),
        peak(5, int),
        peak(np.uint8(5), UInt8[Array, ""]),
        peak({"a": 5}, dict[str, Int[Array, ""]]),
        peak(jax.random.PRNGKey(0), PRNGKeyArray),
        peak(jax.random.key(0)),
        peak(True),
        peak(5, trainable=False),
        peak(jnp.array(5), marker=eqx.field),
        peak(jnp.array(5), marker=jarp.auto),
        peak(peak(5), marker=jarp.field, trainable=False),
    ],
)
def test_integers_that_are_meant_stay_fixed(model):
    params, build = jarp.parameters(model)
    assert list(params) == ["height"]
    assert eqx.tree_equal(build(params), model)


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": "centre"},
        {"exclude": lambda x: x.dtype == jnp.int32},
        {"select": "height"},
        {"select": iter(["height"])},
    ],
)
def test_so_do_those_that_are_not_chosen(options):
    params, build = jarp.parameters(peak(5), **options)
    assert (list(params), build(params).centre) == (["height"], 5)


def test_a_tied_integer_follows_its_source():
    source = {"0": peak(7, Int[Array, ""]), "1": peak(5)}
    params, build = jarp.parameters(source, tie={"1.centre": "0.centre"})
    assert build(params)["1"].centre == 7


def test_the_indices_of_a_sparse_matrix_are_meant():
    matrix = sparse.BCOO((jnp.ones(1), jnp.zeros((1, 2), int)), shape=(2, 2))
    assert len(jarp.parameters(peak(matrix))[0]) == 2


@pytest.mark.parametrize("model", [peak(5.0), peak(5, Float[Array, ""])])
def test_floats_are_trained(model):
    assert jarp.parameters(model)[0] == {"centre": 5, "height": 1}
