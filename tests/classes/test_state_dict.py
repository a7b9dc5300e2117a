import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import assert_same

import jarp_eqx as jarp
from jarp_eqx import load_state_dict, state_dict

NET = models.net(scale=0.1)


def test_what_it_holds():
    key = jax.random.key(3)
    tree = {
        "b": NET.blocks[0],
        "key": key,
        "n": 2,
        "on": True,
        "s": "a",
        "x": np.int8(1),
    }
    state = state_dict(tree)
    assert list(state) == [
        *("b.attn.weight", "b.attn.bias", "b.gain", "b.heads", "b.scale"),
        *("key", "n", "on", "x"),
    ]
    assert_same(state["key"], jax.random.key_data(key))
    assert_same([state["b.scale"], state["on"]], [np.array(0.1), np.array(True)])
    assert all(isinstance(state[k], np.ndarray) for k in ("b.heads", "n", "x"))
    assert_same(load_state_dict(tree, state), tree)


def test_what_it_refuses():
    with pytest.raises(ValueError, match=r"the path 'a\.b'"):
        state_dict({"a.b": 1, "a": {"b": 2}})
    with pytest.raises(ValueError, match="big is"):
        state_dict({"big": 2**80})
    with pytest.raises(TypeError, match="dict of arrays"):
        load_state_dict(NET, NET)


@pytest.mark.parametrize("like", [models.net(1), eqx.filter_eval_shape(models.net)])
def test_round_trip_with_an_auto_number(like):
    assert_same(load_state_dict(like, state_dict(NET)), NET)
    assert like.blocks[0].scale == 0.125


def test_a_static_number_is_compared():
    for like in (models.net(heads=4), jarp.replace(NET, {"config.steps": 9})):
        with pytest.raises(ValueError, match=r"static value is \d, but was \d when"):
            load_state_dict(like, state_dict(NET), strict=False)
    with pytest.raises(ValueError, match="static value"):
        load_state_dict(models.Plain(meta=1), state_dict(models.Plain(meta=1.0)))


def test_numbers_may_be_missing_or_rounded():
    arrays = {k: v for k, v in state_dict(NET).items() if isinstance(v, jax.Array)}
    assert_same(load_state_dict(models.net(1, scale=0.1), arrays), NET)
    plain = models.Plain(meta=0.1, either=float("nan"))
    rounded = {k: jnp.asarray(v) for k, v in state_dict(plain).items()}
    assert load_state_dict(plain, rounded).meta == 0.1


def test_one_error_lists_everything():
    state = state_dict(NET) | {"extra": np.ones(1), "head.bias": np.ones(2)}
    del state["steps"], state["head.weight"]
    with pytest.raises(ValueError, match="does not fit this Net") as caught:
        load_state_dict(NET, state)
    assert str(caught.value).splitlines()[1:-1] == [
        "  head.weight: missing from the state",
        "  head.bias: expected shape (1,), got float64[2]",
        "  steps: missing from the state",
        "  extra: unexpected key",
    ]
    with pytest.raises(ValueError, match=r"head\.bias: expected shape"):
        load_state_dict(NET, state, strict=False)
    partial = load_state_dict(NET, state | {"head.bias": np.ones(1)}, strict=False)
    assert_same(partial, jarp.replace(NET, {"head.bias": jnp.ones(1)}))


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.0, "i4"),
        (1.0, "bool"),
        (1j, "f4"),
        (300, "i1"),
        (-1, "u4"),
        (2, "bool"),
        (1e9, "f2"),
    ],
)
def test_a_cast_never_changes_a_value_in_kind(value, dtype, xp):
    with pytest.raises(ValueError, match=r"x: .*(not cast|does not fit)"):
        load_state_dict({"x": jnp.zeros((), dtype)}, {"x": xp.array(value)})


def test_arrays_take_the_dtype_and_sharding_of_like():
    mesh = jax.make_mesh((8,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, PartitionSpec("i"))
    like = [
        jax.device_put(jnp.zeros(8, jnp.bfloat16), sharding),
        jax.ShapeDtypeStruct((8,), "f4", sharding=sharding),
        np.zeros(8, "f8"),
        jnp.zeros(8),
    ]
    source = np.arange(8, dtype="f4")
    loaded = load_state_dict(like, dict.fromkeys("0123", source))
    source[:] = 0
    assert [x.dtype for x in loaded] == [x.dtype for x in like]
    assert all(x.tolist() == list(range(8)) for x in loaded)
    assert [x.sharding for x in loaded[:2]] == [sharding] * 2
    assert (type(loaded[2]), loaded[3].committed) == (np.ndarray, False)


def test_a_template_under_an_explicit_mesh():
    def make():
        return [jnp.zeros(8), jnp.zeros(8, out_sharding=PartitionSpec("i"))]

    with jax.set_mesh(
        jax.make_mesh((8,), ("i",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        loaded = load_state_dict(
            eqx.filter_eval_shape(make), dict.fromkeys("01", np.ones(8))
        )
        assert [x.sharding for x in loaded] == [x.sharding for x in make()]


def test_donating_what_was_loaded_spares_the_state():
    state = state_dict(models.net())
    load_state_dict(NET, state).head.weight.delete()
    assert_same(state["head.weight"], NET.head.weight)


def test_the_entries_of_a_state_have_the_paths_of_their_layers():
    class Model(eqx.Module):
        layers: dict

    index = eqx.nn.StateIndex(jnp.ones(1))
    _, state = eqx.nn.make_with_state(Model)({"a-b": [index], "a b": {3: index}})
    assert list(state_dict(state)) == ["layers.a b.3", "layers.a-b.0"]


def test_converters_do_not_run_again_and_jit_can_load():
    class Logged(eqx.Module):
        x: jax.Array = jarp.array(converter=jnp.log)

    assert_same(
        jax.jit(load_state_dict)(Logged(1.0), state_dict(Logged(5.0))), Logged(5.0)
    )


class TestExclude:
    STATE = jarp.state_dict(models.net(1))
    LIKE = jarp.replace(models.net(2), head=eqx.nn.Linear(4, 7, key=jax.random.key(0)))

    def test_a_pretrained_body_under_a_new_head(self):
        state = self.STATE | {"head.old": np.ones(1), "pooler.w": np.ones(1)}
        loaded = jarp.load_state_dict(self.LIKE, state, exclude=["head", "pooler"])
        assert loaded.head is self.LIKE.head
        assert_same(loaded.blocks, models.net(1).blocks)

    def test_it_stays_strict_about_the_rest(self):
        state = self.STATE | {"extra": np.ones(1)}
        del state["blocks.0.gain"]
        with pytest.raises(ValueError, match=r"gain: missing.*\n  extra: unexpected"):
            jarp.load_state_dict(self.LIKE, state, exclude="head")
        with pytest.raises(ValueError, match="nearest paths are 'head'"):
            jarp.load_state_dict(self.LIKE, self.STATE, exclude="haed")


def test_a_lenient_load_of_nothing_warns():
    like = {"w": jnp.zeros(1)}
    with pytest.warns(UserWarning, match=r"nothing.*'w'.*'model\.w'") as caught:
        jarp.load_state_dict(like, {"model.w": np.ones(1)}, strict=False)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="loaded nothing"):
        jarp.load_state_dict(like | {"h": 1}, {"h": 1}, exclude="h", strict=False)
    assert_same(jarp.load_state_dict(like, {}, strict=False), like)


def test_an_abstract_key_keeps_its_sharding():
    mesh = jax.make_mesh((8,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu"))
    rows = jax.NamedSharding(mesh, jax.P("i"))
    key = jax.ShapeDtypeStruct((8,), jax.random.key(0).dtype, sharding=rows)
    assert jarp.state_dict([key])["0"] == jax.ShapeDtypeStruct(
        (8, 2), "u4", sharding=rows
    )


@pytest.mark.parametrize("library", [np, jnp])
@pytest.mark.parametrize("value", [1000.0, 1000, -np.inf])
def test_a_value_that_float8_cannot_hold(library, value):
    like = [jnp.zeros((), jnp.float8_e4m3fn)]
    assert float(jarp.load_state_dict(like, {"0": library.array(448.0)})[0]) == 448
    with pytest.raises(ValueError, match="0: a value does not fit float8_e4m3fn"):
        jarp.load_state_dict(like, {"0": library.array(value)})


def test_the_weak_type_is_that_of_like():
    like = [jnp.asarray(0.5), jnp.float32(0.5)]
    state = {"0": np.float32(2), "1": jnp.asarray(3.0)}
    for loaded in (
        jarp.load_state_dict(like, state),
        jarp.load_state_dict(jax.eval_shape(lambda: like), state),
        jax.jit(jarp.load_state_dict)(like, state),
    ):
        assert (loaded, jarp.tree.diff(loaded, like)) == ([2, 3], [])
        assert (loaded[0] * jnp.ones(1, "bfloat16")).dtype == "bfloat16"


def test_a_ref_is_saved_by_value_and_loaded_into_a_new_one():
    saved, like = ({"r": jax.new_ref(jnp.full(2, x))} for x in (1.0, 0.0))
    state = jarp.state_dict(saved)
    saved["r"][0] = 9.0
    loaded = jarp.load_state_dict(like, state)["r"]
    assert isinstance(loaded, jax.Ref)
    assert (loaded[...].tolist(), like["r"][...].tolist()) == ([1, 1], [0, 0])
    with pytest.warns(UserWarning, match=r"lacks the jax\.Ref at r"):
        assert jarp.load_state_dict(like, {})["r"] is like["r"]
