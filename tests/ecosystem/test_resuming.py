"""The manual's two ways to save a run, resumed by a script that has changed since."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.flax import save_file
from safetensors.numpy import load_file
from support import assert_same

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
