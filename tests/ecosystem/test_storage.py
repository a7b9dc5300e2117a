"""Saving and loading. The files in `tests/stored` must open in every later release."""

import collections
import pickle
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file
from support import ROOT, assert_same, run_python

import jarp_eqx as jarp
from jarp_eqx._parameters import _builder
from jarp_eqx._ravel import _structure

STORED = ROOT / "tests" / "stored"


def objects():
    return {
        "layer": models.layer(name="saved", gain=2.0),
        "plain": models.Plain(2, {"axes": [0, 1]}, ("a", 1.0)),
        "config": models.Config(5),
    }


def tree():
    return {"z": models.layer(), "c": jnp.array([1j]), "n": np.arange(2), "m": 1.0}


def structure():
    return jarp.ravel(tree(), select=eqx.is_inexact_array, split_complex=True)[1]


def test_pickle_into_a_new_process(tmp_path):
    mlp = eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(0))
    stored = objects(), structure(), jarp.ravel(mlp)
    (tmp_path / "stored.pickle").write_bytes(pickle.dumps(stored))
    result = run_python(f"""
        import pickle, pathlib, jax, jax.numpy as jnp
        data = pathlib.Path({str(tmp_path / "stored.pickle")!r}).read_bytes()
        objects, structure, (flat, mlp) = pickle.loads(data)
        layer, plain = objects["layer"], objects["plain"]
        print(layer.name, plain.meta, plain.either, objects["config"].steps)
        print(jax.jit(lambda layer: layer(jnp.zeros(3)))(layer))
        print(list(structure.unravel(jnp.zeros(structure.size))))
        print(mlp.unravel(flat)(jnp.ones(1)))
    """)
    assert result.stdout.splitlines() == [
        "saved {'axes': [0, 1]} ('a', 1.0) 5",
        "[1. 0.]",
        "['z', 'c', 'n', 'm']",
        str(mlp(jnp.ones(1))),
    ]


def test_format_1_opens():
    loaded, loaded_structure = pickle.loads((STORED / "format_1.pickle").read_bytes())
    assert_same(loaded, objects())
    assert loaded_structure == structure()
    assert_same(loaded_structure.unravel(structure().ravel(tree())), tree())
    like = jax.tree.map(jnp.zeros_like, objects())
    assert_same(eqx.tree_deserialise_leaves(STORED / "format_1.eqx", like), objects())


def test_format_1_functions_and_static_halves_open():
    loaded = pickle.loads((STORED / "format_1_functions.pickle").read_bytes())
    x = jnp.ones(3)
    assert_same(loaded["fallback"](x), models.layer()(x), rtol=1e-6)
    with pytest.warns(UserWarning, match="donated"):
        assert_same(loaded["jit"](x + 0), models.layer()(x), rtol=1e-6)
    assert loaded["named"] is models.double
    tree = {"z": models.layer(), "a": [np.ones(1), "m"]}
    assert loaded["static"] == jarp.tree.partition(tree)[1]


def bounded_structure():
    tree = {"decay": models.Decay(offset=3.0), "x": jnp.arange(3.0)}
    return jarp.ravel(tree, select={"decay": True, "x": np.arange(3) > 0})[1]


def test_format_2_opens():
    loaded = pickle.loads((STORED / "format_2.pickle").read_bytes())
    assert loaded == bounded_structure()
    assert loaded.upper.tolist() == [np.inf, 1, np.inf, np.inf]
    tree = loaded.unravel([1, 0.5, 8, 9])
    assert (tree["x"].tolist(), tree["decay"].offset) == ([0, 8, 9], 3)


def test_format_3_opens():
    loaded, build = pickle.loads((STORED / "format_3.pickle").read_bytes())
    assert loaded == bounded_structure()
    params, expected = models.fit()
    assert repr(build) == repr(expected)
    assert_same(
        build({k.removesuffix(".raw"): u for k, u in params.items()}), expected(params)
    )


def test_a_stored_builder_takes_the_params_that_were_stored_with_it():
    stored = pickle.loads((STORED / "format_3_params.pickle").read_bytes())
    params, build = stored["params"], stored["build"]
    for each in (build, pickle.loads(pickle.dumps(build))):
        values = jarp.state_dict(each(params))
        assert_same(
            {key: values[key] for key in stored["model"]}, stored["model"], 1e-6
        )
        assert each.log_det(params) == pytest.approx(stored["log_det"], rel=1e-6)
    fresh = models.fit()[1]
    assert_same(jarp.load_state_dict(fresh, stored["build_state"]), fresh)


def acids():
    tree = {"pH7.5": models.Decay(2, 0.25, 3), "k": jnp.arange(3.0)}
    return jarp.parameters(tree, exclude="k[0]")


def test_format_4_opens():
    data = (STORED / "format_4.pickle").read_bytes()
    assert b"jarp_eqx._core._rules" in data
    stored = pickle.loads(data)
    assert_same(stored["objects"], objects())
    assert stored["structure"] == bounded_structure()
    assert stored["structure"].unravel([1, 0.5, 8, 9])["x"].tolist() == [0, 8, 9]
    assert_same(stored["jit"](jnp.ones(3)), models.layer()(jnp.ones(3)), rtol=1e-6)
    params, build = stored["params"], stored["build"]
    expected, fresh = acids()
    assert_same(params, expected, rtol=1e-6)
    assert_same(build(params), fresh(expected), rtol=1e-6)
    assert list(jarp.tree.find(params, "**.amplitude")) == ["pH7.5.amplitude.raw"]


def test_format_4_opens_in_a_process_that_has_imported_nothing():
    path = STORED / "format_4_transform.pickle"
    assert b"jarp_eqx._core._maps" in path.read_bytes()
    run_python(f"""
        import math, pathlib, pickle, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # NumPyro's, from JAX
        params, build = pickle.loads(pathlib.Path({str(path)!r}).read_bytes())
        assert math.isclose(params["a.b.raw"], math.asinh(2), rel_tol=1e-6)
        assert math.isclose(build(params)["a.b"], 2, rel_tol=1e-6)
        assert math.isclose(build.log_det(params), math.log(5) / 2, rel_tol=1e-6)
    """)


def run(seed):
    """A training run, with values that `state_dict` passed over in format 4."""
    norm = eqx.nn.BatchNorm(2, "batch", mode="batch")
    return {
        "net": models.net(seed, scale=0.25 * seed),
        "stats": jax.tree.map(lambda x: x + seed, eqx.nn.State(norm)),
        "step": 100 * seed,
        "losses": [1.5 * seed, 0.5 * seed],
        "phase": f"stage{seed}",
        "rng": np.random.default_rng(seed),
        "recent": collections.deque([seed]),
        "best": None,
    }


def test_a_format_4_state_loads_though_it_could_not_be_saved_today():
    stored, saved, like = load_file(STORED / "format_4.safetensors"), run(1), run(2)
    loaded = jarp.load_state_dict(like, stored)
    for name in ("net", "stats", "step", "losses"):
        assert_same(jax.tree.leaves(loaded[name]), jax.tree.leaves(saved[name]), 1e-6)
    assert loaded["net"].blocks[0].scale == 0.25
    assert all(loaded[name] is like[name] for name in ("phase", "rng", "recent"))
    with pytest.raises(ValueError, match="heads: the static value is 4"):
        jarp.load_state_dict(like | {"net": models.net(heads=4)}, stored)
    with pytest.raises(TypeError, match="would not be saved"):
        jarp.state_dict(saved)


def test_the_changelog_migrates_saved_params_and_their_optimiser_state():
    params, build = jarp.parameters([models.Decay(), jnp.zeros(2)])
    like = params, optax.adam(0.1).init(params)
    stored = load_file(STORED / "format_3_training.safetensors")
    with pytest.raises(ValueError, match="changelog"):
        jarp.load_state_dict(like, stored)
    changes = (ROOT / "CHANGELOG.md").read_text().split("\n## 0.2.0\n")[1]
    migration = re.search(r"```py\n(.*?)```", changes, re.S)
    names = {"jarp": jarp, "like": like, "stored": stored}
    exec(migration[1], names)
    params, state = names["loaded"]
    assert_same(build(params)[0], models.Decay(1.809676, 0.2692142), rtol=1e-6)
    assert state[0].mu["0.amplitude.raw"] == pytest.approx(0.1 * np.log(2))


@pytest.mark.parametrize("load", [_structure.load, _builder.load])
def test_a_later_format_is_refused(load):
    with pytest.raises(ValueError, match="Upgrade jarp-eqx"):
        load(5)


def test_new_pickles_name_only_the_documented_modules():
    functions = jarp.filter_jit(models.layer()), jarp.filter_grad(models.layer)
    data = pickle.dumps(
        (objects(), bounded_structure(), functions, models.fit()), protocol=0
    )
    assert set(re.findall(rb"jarp_eqx\.([\w.]+)", data)) == {
        *(b"tree._metadata", b"tree._partition", b"_classes._storage"),
        b"_parameters._builder",
        *(b"_ravel._structure", b"_transforms._jit", b"_transforms._grad"),
    }


def test_the_gradient_of_a_jitted_function_pickles():
    slope = pickle.loads(pickle.dumps(jarp.filter_grad(models.double)))
    assert slope(jnp.ones(())) == 2
