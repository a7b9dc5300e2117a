import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest
from support import assert_same

import jarp_eqx as jarp

NET = models.net()


class Marked(eqx.Module):
    drop: object = jarp.auto()
    inference: bool = False


class Static(eqx.Module):
    drop: object = jarp.static()


DROP = eqx.nn.Dropout(0.5)


@pytest.mark.parametrize(
    "model",
    [
        Marked(DROP),
        Static(DROP),
        Static({"a": [eqx.nn.Sequential([DROP])]}),
        [jnp.ones(1), eqx.nn.Sequential([Static(Marked(DROP))])],
        NET,
    ],
)
def test_inference_mode_never_leaves_a_flag_on(model):
    with pytest.raises(ValueError, match=r'replace\(model, {"\*\*\.inference": True}'):
        eqx.nn.inference_mode(model)
    switched = jarp.replace(model, {"**.inference": True})
    assert set(jarp.tree.find(switched, "**.inference").values()) == {True}
    assert len(jax.tree.leaves(switched)) == len(jax.tree.leaves(model))
    assert_same(eqx.nn.inference_mode(switched), switched)
    with pytest.raises(ValueError, match='inference": False'):
        eqx.nn.inference_mode(switched, value=False)


def test_inference_mode_still_switches_what_it_can_and_others_may_ask():
    assert eqx.nn.inference_mode(Marked([DROP, jnp.ones(1)])).drop[0].inference
    assert not hasattr(Static(DROP), "inference")
    assert Marked(DROP).inference is False
    assert eqx.nn.inference_mode([Static({"inference": False}), DROP])[1].inference
