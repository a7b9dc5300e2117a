"""The manual's two ways to save a run, resumed by a script that has changed since."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from safetensors.flax import save_file
from safetensors.numpy import load_file
from support import ROOT, assert_same

import jarp_eqx as jarp

ADAM = optax.adam(0.01)
OPTIM = jarp.optimizer(ADAM)


def make(seed=0, upper=1.0, dtype="float32"):
    """A model from a class that is declared anew, as it is in another process."""

    class Model(eqx.Module):
        frozen: jax.Array = jarp.array(trainable=False)
        weight: jax.Array = jarp.array()
        rate: jax.Array = jarp.array(bounds=(0, upper))

    frozen, weight = np.random.default_rng(seed).normal(size=(2, 3))
    return Model(*(jnp.asarray(x, dtype) for x in (frozen, weight, 0.3 * upper)))


def loss(model):
    return ((model.weight - model.frozen) ** 2).sum() - model.rate


@jax.jit
def step(run):
    updates, state = OPTIM.update(
        jax.grad(loss)(run["model"]), run["optim"], run["model"]
    )
    return {"model": eqx.apply_updates(run["model"], updates), "optim": state}


@jax.jit
def params_step(run):
    grads = jax.grad(lambda params: loss(run["build"](params)))(run["params"])
    updates, state = ADAM.update(grads, run["optim"])
    return run | {"params": optax.apply_updates(run["params"], updates), "optim": state}


def start(model, optim=OPTIM):
    return {"model": model, "optim": optim.init(model)}


def params_start(model):
    params, build = jarp.parameters(model)
    return {"params": params, "build": build, "optim": ADAM.init(params)}


def values(run):
    return vars(run["model"] if "model" in run else run["build"](run["params"]))


@pytest.fixture
def reload(tmp_path):
    def reload(run, like, **options):
        save_file(jarp.state_dict(run), tmp_path / "run")
        return jarp.load_state_dict(like, load_file(tmp_path / "run"), **options)

    return reload


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("begin", "advance"), [(start, step), (params_start, params_step)]
)
def test_another_seed_resumes_bit_for_bit(reload, begin, advance, dtype):
    run = advance(begin(make(0, dtype=dtype)))
    resumed = reload(run, begin(make(1, dtype=dtype)))
    assert_same(values(advance(resumed)), values(advance(run)))


def test_a_widened_bound_keeps_the_value_and_frees_it(reload):
    run = step(start(make()))
    resumed = reload(run, start(make(upper=10.0)))
    assert_same(values(resumed), values(run))
    assert 0 < values(step(resumed))["rate"] - values(run)["rate"] < 0.01
    for _ in range(200):
        resumed = step(resumed)
    assert 1 < values(resumed)["rate"] < 10


def test_a_narrowed_bound_holds_after_one_step(reload):
    resumed = reload(step(start(make())), start(make(upper=0.25)))
    assert 0.249 < values(step(resumed))["rate"] < 0.25


def test_a_saved_builder_brings_its_bounds_until_parameters_is_called_again(reload):
    run = params_step(params_start(make()))
    resumed = reload(run, params_start(make(upper=10.0)))
    assert_same(values(params_step(resumed)), values(params_step(run)))
    params, build = jarp.parameters(resumed["build"](resumed["params"]))
    assert_same(vars(build(params)), values(run), rtol=1e-6)
    assert build(params | {"rate.raw": 0.0}).rate == 5


def test_training_other_arrays_needs_a_new_state(reload):
    run = step(start(make()))
    like = start(make(1), jarp.optimizer(ADAM, exclude="weight"))
    with pytest.raises(ValueError, match=r"optim\.0\.mu\.weight: unexpected key"):
        reload(run, like)
    resumed = reload(run, like, exclude="optim")
    assert_same(values(resumed), values(run))
    assert_same(resumed["optim"], like["optim"])


# Release 0.2.0 wrote these files with the definitions below. Each holds a run after 3
# steps, and "next" in the safetensors file is the model after one more.
STORED = ROOT / "tests" / "stored" / "optimizer_0_2_0"
CHOICE = {"exclude": ["net.head.weight[0,1]", "mesh.x[1]", "mesh.k[0]", "net.blocks.0"]}
OPTIONS = CHOICE | {
    "bounds": {"mesh.k": ([0, 1, 2], None)},
    "tie": {"decays.1.fraction": "decays.0.fraction"},
}
INNER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adamw(0.1, weight_decay=0.5, mask=lambda p: jarp.tree.mask(p, "**.weight")),
)


def stored_model(seed):
    return {
        "net": models.net(seed),
        "mesh": models.Mesh(jnp.arange(6.0).reshape(3, 2), [-1.0, 2, 3]),
        "decays": [models.Decay(2, 0.25, seed), models.Decay(3, 0.25)],
    }


def stored_step(run, optim):
    grads = jax.tree.map(jnp.cos, eqx.filter(run["model"], eqx.is_inexact_array))
    updates, state = optim.update(grads, run["optim"], run["model"])
    return {"model": eqx.apply_updates(run["model"], updates), "optim": state}


def migrated(like, stored):
    """Run the manual's own lines."""
    text = (
        (ROOT / "docs" / "training.md").read_text().split("Resume a run of 0.2.0")[-1]
    )
    names = {"jarp": jarp, "jax": jax, "np": np}
    names |= {"like": like, "stored": stored, "choice": CHOICE}
    exec(re.search(r"```py\n(.*?)```", text, re.DOTALL)[1], names)
    return names["run"]


@pytest.mark.parametrize("suffix", [".safetensors", ".eqx"])
def test_a_run_of_0_2_0_takes_the_same_next_step(suffix):
    optim = jarp.optimizer(INNER, **OPTIONS)
    like = start(stored_model(1), optim)
    stored = load_file(STORED.with_suffix(".safetensors"))
    expected = {k: stored.pop(k) for k in list(stored) if k.startswith("next.")}
    expected = jarp.load_state_dict({"next": like["model"]}, expected)["next"]
    if suffix == ".eqx":
        params, _ = jarp.parameters(like["model"], **OPTIONS)
        old = like | {"optim": INNER.init(params)}
        old = eqx.tree_deserialise_leaves(STORED.with_suffix(suffix), old)
        with pytest.raises(ValueError, match=r"Resume a run of 0\.2\.0"):
            stored_step(old, optim)
        stored = jarp.state_dict(old, exclude="__static__")
    for select in ("**", "**.mesh.x"):  # bounded, and only partly fixed
        with pytest.raises(ValueError, match=r"Resume a run of 0\.2\.0"):
            jarp.load_state_dict(like, stored, select=select)
    assert_same(stored_step(migrated(like, stored), optim)["model"], expected, 1e-6)


def test_a_run_of_0_2_0_loads_directly_if_each_array_is_free_or_fixed():
    stored = load_file(STORED.with_suffix(".safetensors"))
    block = {"net": models.net(1)}
    like = start(block, jarp.optimizer(INNER, select="net.blocks.1"))
    run = jarp.load_state_dict(like, stored, select="optim.**.blocks.1")
    moment = run["optim"][1][0].nu["net"].blocks[1].gain
    np.testing.assert_array_equal(moment, stored["optim.1.0.nu.net.blocks.1.gain"])
    assert moment.all()


def test_a_state_for_the_free_entries_alone_is_not_broadcast():
    model = {"x": jnp.ones((2, 2))}
    state = ADAM.init(jarp.parameters(model, exclude="x[:, 0]")[0])
    with pytest.raises(ValueError, match=r"(?s)mu\.x has the shape.*a run of 0\.2\.0"):
        jarp.optimizer(ADAM, exclude="x[:, 0]").update(model, state, model)
