"""`state_dict` through real file formats."""

import re
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
import safetensors.flax
import safetensors.numpy
from jax.experimental.layout import Format, Layout
from support import ROOT, assert_same, restore_with_orbax

import jarp_eqx as jarp

# Orbax uses names that JAX has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import orbax.checkpoint as ocp


def through_safetensors(state, folder):
    safetensors.flax.save_file(state, folder / "state")
    return safetensors.numpy.load_file(folder / "state")


def through_npz(state, folder):
    np.savez(folder / "state.npz", **state)
    with np.load(folder / "state.npz") as loaded:
        return dict(loaded)


def orbax_recipe():
    text = (ROOT / "docs" / "saving.md").read_text()
    names = {"jax": jax, "jarp": jarp, "np": np}
    exec(re.search(r"def save\(.*?(?=```)", text, re.DOTALL)[0], names)
    return names


def through_orbax(state, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        manual = orbax_recipe()
        manual["save"](checkpointer, folder / "state", state)
        return manual["restore"](checkpointer, folder / "state", state)


class Norms(jarp.Module):
    first: eqx.nn.BatchNorm
    second: eqx.nn.BatchNorm
    gain: jax.Array = jarp.array()
    shift: jax.Array = jarp.array()


class Reordered(jarp.Module):
    shift: jax.Array = jarp.array()
    gain: jax.Array = jarp.array()
    second: eqx.nn.BatchNorm
    first: eqx.nn.BatchNorm


def norms(cls, x):
    layers = {n: eqx.nn.BatchNorm(2, "b", mode="batch") for n in ("first", "second")}
    model, state = eqx.nn.make_with_state(cls)(**layers, gain=x, shift=2 * x)
    run = jax.vmap(model.first, (0, None), (0, None), axis_name="b")
    return model, run(jnp.full((2, 2), x), state)[1]


def everything(seed):
    a, b = (eqx.nn.Linear(2, 2, key=jax.random.key(seed + i)) for i in (0, 1))
    return {
        "net": models.net(seed, scale=0.25 * seed),
        "shared": eqx.nn.Shared((a, b), lambda p: p[1].weight, lambda p: p[0].weight),
        "norms": norms(Norms, float(seed)),
        "half": jnp.full(3, seed / 3, jnp.bfloat16),
        "key": jax.random.split(jax.random.key(seed)),
        "columns": np.arange(6 * seed, 6 * seed + 6, dtype="f4").reshape(2, 3).T,
        "epoch": seed,
    }


@pytest.mark.parametrize("through", [through_safetensors, through_npz, through_orbax])
def test_round_trips(through, tmp_path):
    saved = everything(1)
    loaded = jarp.load_state_dict(
        everything(2), through(jarp.state_dict(saved), tmp_path)
    )
    assert loaded["net"].blocks[0].scale == 0.25
    arrays = [
        eqx.filter(jax.tree.leaves(t), eqx.is_array_like) for t in (loaded, saved)
    ]
    assert_same(*arrays)
    assert_same(loaded["shared"]()[1].weight, saved["shared"]()[0].weight)


def test_into_a_class_whose_fields_were_reordered():
    state = jarp.state_dict(norms(Norms, 1.0))
    assert_same(
        *(
            jax.tree.leaves(eqx.filter(tree, eqx.is_array))
            for tree in (
                jarp.load_state_dict(norms(Reordered, 5.0), state),
                norms(Reordered, 1.0),
            )
        )
    )


def test_the_stored_keys_and_values_still_load():
    stored = safetensors.numpy.load_file(ROOT / "tests/stored/state_dict.safetensors")
    assert stored.keys() <= jarp.state_dict(everything(2)).keys()
    loaded = jarp.load_state_dict(everything(2), stored)
    assert (loaded["epoch"], loaded["net"].blocks[1].scale) == (1, 0.25)
    assert_same(loaded["net"], everything(1)["net"], rtol=1e-6)


def test_orbax_casts_nothing_before_we_see_it(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", jarp.state_dict({"k": jnp.array([0.5])}))
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match="k: float32 is not cast to int32"):
            restore_with_orbax(checkpointer, tmp_path / "state", {"k": jnp.array([1])})


def test_an_array_in_column_major_order(tmp_path):
    x = jnp.arange(6.0).reshape(2, 3)
    columns = jax.device_put(x, Format(Layout((1, 0)), x.sharding))
    assert_same(through_safetensors(jarp.state_dict([columns]), tmp_path)["0"], x)


@pytest.mark.parametrize("through", [through_safetensors, through_npz, through_orbax])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_bfloat16_file(through, dtype, tmp_path):
    values = jnp.array([1.5, -0.375], "bfloat16")
    state = through(jarp.state_dict([values]), tmp_path)
    loaded = jarp.load_state_dict([jnp.zeros(2, dtype)], state)
    assert_same(loaded, [values.astype(dtype)])


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float32"])
def test_a_float8_file_of_numpy_has_lost_its_dtype(dtype, tmp_path):
    state = through_npz(jarp.state_dict([jnp.ones(1, "float8_e4m3fn")]), tmp_path)
    with pytest.raises(ValueError, match=r"0: the file has lost the dtype.*\.view\("):
        jarp.load_state_dict([jnp.zeros(1, dtype)], state)
    state["0"] = state["0"].view(jnp.float8_e4m3fn)
    assert float(jarp.load_state_dict([jnp.zeros(1, dtype)], state)[0][0]) == 1


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_orbax_keeps_float8(dtype, tmp_path):
    tree = [jnp.full(2, 1.5, dtype)]
    state = through_orbax(jarp.state_dict(tree), tmp_path)
    assert_same(jarp.load_state_dict([jnp.zeros(2, dtype)], state), tree)


def test_the_numpy_recipe_keeps_keys_that_are_named_like_its_options(tmp_path):
    tree = {"file": jnp.ones(1), "allow_pickle": jnp.ones(2), "net": models.net(1)}
    np.savez(tmp_path / "model.npz", **jarp.state_dict({"model": tree}))
    like = jax.tree.map(jnp.zeros_like, tree)
    with np.load(tmp_path / "model.npz") as file:
        assert_same(jarp.load_state_dict({"model": like}, file)["model"], tree)


def test_the_orbax_recipe_on_a_model(tmp_path):
    manual, path = orbax_recipe(), tmp_path / "model"
    with ocp.StandardCheckpointer() as checkpointer:
        manual["save"](checkpointer, path, models.net(1))
        assert_same(manual["restore"](checkpointer, path, models.net(2)), models.net(1))
        other = jarp.replace(models.net(2), {"config.axes": ("a", "longer", "one")})
        with pytest.raises(ValueError, match=r"config\.axes: the static value"):
            manual["restore"](checkpointer, path, other)


def test_a_stored_record_of_static_values_is_still_compared():
    stored = safetensors.numpy.load_file(
        ROOT / "tests/stored/static_record.safetensors"
    )
    meta = {
        "kind": "rbf",
        "stride": (1, None, 0.5),
        "words": tuple(map(str, range(40))),
    }
    assert jarp.load_state_dict(models.Plain(0.0, meta, "unit"), stored).x == 2
    with pytest.raises(ValueError, match=r"meta: the static.*\n  either: the static"):
        jarp.load_state_dict(models.Plain(0.0, meta | {"kind": "m"}, "none"), stored)
