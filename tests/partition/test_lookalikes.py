"""Another library's array is taken whole or refused, and never stripped or left out."""

import astropy.table
import astropy.utils.masked
import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pandas as pd
import pint
import pytest
import xarray as xr
from astropy import units
from jaxtyping import Array, Float
from support import assert_same, run_python

import jarp_eqx as jarp

KM = pint.UnitRegistry().km
X = np.array([1.5, 2.5])
W = jnp.ones(2)

QUANTITIES = {
    "astropy": X * units.km,
    "astropy scalar": 1.5 * units.km,
    "column": astropy.table.Column(X, unit="km"),
    "pint": X * KM,
    "pint scalar": 1.5 * KM,
    "xarray of pint": xr.DataArray(X * KM),
}
LABELLED = {
    "Series": pd.Series(X),
    "DataFrame": pd.DataFrame({"unit": X, "units": X, "data": X}),
    "DataArray": xr.DataArray(X, attrs={"units": "km"}),
    "Dataset": xr.Dataset({"a": ("x", X)}),
}


def fit(tree, **options):
    return jarp.fit(tree, nll=lambda m: jnp.sum(m["w"] ** 2), **options)


TAKE_A_TREE = pytest.mark.parametrize(
    "call", [jarp.ravel, jarp.parameters, fit, jarp.state_dict]
)


@pytest.mark.parametrize("x", QUANTITIES.values(), ids=QUANTITIES)
def test_a_unit_is_never_dropped(x):
    tree, plain = {"w": W, "x": x}, {"w": W, "x": np.ones(np.shape(x))}
    for call in [
        lambda: models.Plain(x),
        lambda: models.Plain([x, x]),
        lambda: jarp.replace(models.Plain(), x={"x": x}),
        lambda: jarp.ravel(tree),
        lambda: fit(tree),
        lambda: fit(plain, bounds={"x": (x, None)}),
        lambda: jarp.parameters(plain)[1](tree),
        lambda: jarp.parameters(tree),
        lambda: jarp.state_dict(tree),
        lambda: jarp.load_state_dict(plain, tree),
        lambda: jarp.ravel(plain, bounds={"x": (None, x)}),
        lambda: jarp.parameters(plain, bounds={"x": (None, [x])}),
        lambda: jarp.parameters(plain, bounds={"x": x}),
        lambda: jarp.parameters(plain, tie={"x": lambda m: x}),
        lambda: jarp.ravel(W)[1].table(x=x),
        lambda: jarp.optimizer(optax.sgd(0.1)).init(tree),
        lambda: jarp.parameters(plain, scale={"x": x}),
        lambda: type("A", (jarp.Module,), field_with(bounds=(0, x))),
    ]:
        with pytest.raises(ValueError, match=r"x\S*: .*Convert it to one unit"):
            call()


def field_with(**options):
    return {"__annotations__": {"x": Array}, "x": jarp.array(**options)}


@pytest.mark.parametrize(
    "options",
    [
        lambda x: {"bounds": {"w": (x * KM, None)}},
        lambda x: {"bounds": {"w": ([x, 0 * units.km], None)}},
        lambda x: {"scale": {"w": x * KM}},
    ],
)
def test_nor_is_it_dropped_under_jit(options):
    with pytest.raises(ValueError, match=r"w: .*one unit"):
        jax.jit(lambda x: jarp.parameters({"w": W}, **options(x))[0])(0.5)


def test_nor_from_a_fixed_array_a_vector_or_a_template():
    tree = {"w": W, "x": X * units.km}
    for call in [
        lambda: jarp.parameters(tree, exclude="x"),
        lambda: jarp.ravel(tree, exclude="x"),
        lambda: jarp.ravel(W)[1].unravel(X * KM),
        lambda: jarp.load_state_dict(tree, {"w": W, "x": X}),
    ]:
        with pytest.raises(ValueError, match="one unit"):
            call()


@TAKE_A_TREE
@pytest.mark.parametrize("masked", [np.ma.array, astropy.utils.masked.Masked])
def test_a_mask_is_never_dropped(call, masked):
    with pytest.raises(ValueError, match=r"x: .*filled"):
        call({"x": masked(X, mask=[False, True])})


@TAKE_A_TREE
@pytest.mark.parametrize("name", LABELLED)
def test_a_labelled_array_is_not_passed_over(call, name):
    tree = {"w": W, "x": LABELLED[name]}
    with pytest.raises(TypeError, match=rf"x is a {name}.*np\.asarray.*exclude="):
        call(tree)
    call(tree, exclude=iter(["x"]))
    call(tree, select=iter(["w"]))


@pytest.mark.parametrize("x", [1.5 * KM, {"x": [1.5 * KM]}, LABELLED["Series"]])
def test_auto_does_not_take_one_for_metadata(x):
    with pytest.raises(TypeError, match=r"Plain\.either: .*one unit.*static\(\)"):
        models.Plain(either=x)


def test_nor_does_an_optimizer_with_nothing_declared():
    with pytest.raises(TypeError, match=r"optimizer: x is a Series"):
        jarp.optimizer(optax.sgd(0.1)).init({"w": W, "x": LABELLED["Series"]})


def test_one_that_is_left_out_comes_back_whole():
    class Fit(eqx.Module):
        w: Array
        table: object = jarp.field(trainable=False)

    model = Fit(W, LABELLED["DataFrame"])
    params, build = jarp.parameters(model)
    assert build(params).table is model.table
    flat, structure = jarp.ravel([W, model.table], exclude=pd.DataFrame)
    assert structure.unravel(flat)[1] is model.table


class Floats(jarp.Module):
    x: Float[Array, "..."] = jarp.array()


@pytest.mark.parametrize(
    "x",
    [
        *list(LABELLED.values())[:3],
        pd.Series([1, 2]),
        astropy.table.Column(X.astype(">f8")),
        np.arange(2, dtype=">i4"),
    ],
)
def test_array_converts_what_has_only_numbers_to_lose(x):
    assert_same(Floats(x).x, np.asarray(x, "f4"))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "i2", "i8"])
def test_a_big_endian_array_is_as_a_native_one(dtype):
    def results(x):
        tree = {"w": W, "x": x}
        flat, rest = jarp.ravel(tree, exclude="x")
        params, build = jarp.parameters(tree)
        fixed, build_fixed = jarp.parameters(tree, exclude="x")
        return jax.jit(lambda results: results)(
            [
                models.Plain(x).x,
                jarp.ravel(tree)[0],
                jarp.ravel(x)[1].unravel(x),
                jax.jit(jarp.Structure.unravel)(rest, flat),
                jax.jit(lambda f, p: f(p))(build, params),
                jax.jit(lambda f, p: f(p))(build_fixed, fixed),
                jarp.parameters([W], bounds={"0": (-x.real, None)})[0],
                jarp.parameters(tree, tie={"x": lambda m: x})[1]({"w": W}),
                jarp.filter_jit(jnp.negative)(x),
                jarp.state_dict(tree),
                jarp.load_state_dict({"x": jnp.zeros(2, "c8")}, {"x": x}),
                jarp.load_state_dict({"x": x}, {"x": np.ones(2, "i1")}),
            ]
        )

    assert_same(results(X.astype(f">{dtype}")), results(X.astype(dtype)))


def test_a_big_endian_integer_does_not_wrap():
    with pytest.raises(ValueError, match="does not fit int32"):
        models.Plain(np.array([2**40], ">i8"))


class Length(eqx.Module):
    """A quantity that is a PyTree, as unxt's are."""

    value: Array
    _unit: str = eqx.field(static=True)
    unit = property(lambda self: self._unit)

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.value, dtype)


def test_a_quantity_that_is_a_pytree_keeps_its_unit():
    model = models.Plain(Length(X, "km"))
    flat, structure = jarp.ravel(model)
    params, build = jarp.parameters(model)
    loaded = jarp.load_state_dict(model, jarp.state_dict(model))
    assert_same([structure.unravel(flat), build(params), loaded], [model] * 3)
    assert model.x.unit == "km"


def test_none_of_these_libraries_is_imported():
    run_python("""
        import sys, numpy as np, jarp_eqx as jarp
        jarp.state_dict(jarp.parameters(np.ones(1).view(np.memmap))[0])
        assert not {"pandas", "xarray", "pint", "astropy"} & sys.modules.keys()
    """)
