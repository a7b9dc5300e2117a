import collections
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest
from jaxtyping import TypeCheckError
from support import assert_same

import jarp_eqx as jarp

NET = models.net()


def test_changes_at_any_depth_leave_the_original_alone():
    head = eqx.nn.Linear(4, 2, key=jax.random.key(1))
    new = jarp.replace(NET, {"blocks.*.heads": 4, "head": head}, steps=7)
    assert [block.heads for block in new.blocks] == [4, 4]
    assert new.head is head
    assert_same(new.steps, jnp.int32(7))
    assert new.blocks[0].attn is NET.blocks[0].attn
    assert_same(NET, models.net())


def test_it_agrees_with_tree_at_on_leaves():
    zeros = jnp.zeros(4)
    expected = eqx.tree_at(lambda n: [b.attn.bias for b in n.blocks], NET, [zeros] * 2)
    assert_same(jarp.replace(NET, {"blocks.**.bias": zeros}), expected)


def test_a_module_on_the_way_converts_and_checks_all_its_changes_at_once():
    new = jarp.replace(NET, {"blocks.0.gain": [1.0] * 3, "blocks.0.heads": 3})
    assert_same(new.blocks[0].gain, jnp.ones(3))
    with pytest.raises(ValueError, match=r"(?s)must divide.*Block at blocks\.1"):
        jarp.replace(NET, {"blocks.1.heads": 3})
    with pytest.raises(TypeCheckError, match=r"Block\.heads"):
        jarp.replace(NET, {"blocks.*.heads": "four"})


def test_the_later_pattern_wins():
    def heads(changes):
        return [block.heads for block in jarp.replace(NET, changes).blocks]

    assert heads({"**.heads": 1, "blocks.0.heads": 4}) == [4, 1]
    assert heads({"blocks.0.heads": 4, "**.heads": 1}) == [1, 1]
    other = jarp.replace(NET.blocks[0], heads=1)
    assert heads({"blocks.0": other, "**.heads": 4}) == [4, 4]
    assert heads({"**.heads": 4, "blocks.0": other}) == [1, 4]
    with pytest.raises(ValueError, match="matches nothing"):
        jarp.replace({"a": {"b": 1}}, {"a": {"c": 1}, "a.b": 2})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    data: object
    label: str = dataclasses.field(metadata={"static": True})


def test_every_kind_of_node():
    pair = collections.namedtuple("Pair", "a b")

    def make(v, label):
        return {
            "z": [pair(v, 0), (v,), Registered(v, label)],
            "d": collections.defaultdict(list, k=v),
            "o": collections.OrderedDict(z=v, a=0),
            "m": models.Plain(meta={"k": [v]}, either=None if v == 1 else v),
            "p": jax.tree_util.Partial(max, v).args,
        }

    paths = "z.0.a z.1.0 z.2.data d.k o.z m.meta.k.0 m.either p.0".split()  # noqa: SIM905
    new = jarp.replace(make(1, "a"), dict.fromkeys(paths, 2) | {"z.2.label": "b"})
    assert repr(new) == repr(make(2, "b"))


def test_an_array_in_a_plain_static_field_warns_as_in_equinox():
    with pytest.warns(UserWarning, match=r"Linear\.in_features is static"):
        jarp.replace(NET, {"head.in_features": jnp.array(4)})


def test_bad_arguments():
    with pytest.raises(TypeError, match="by pattern"):
        jarp.replace(NET, NET.head)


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
