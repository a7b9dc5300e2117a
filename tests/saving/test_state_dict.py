import dataclasses
import enum

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import assert_same, run_python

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
        *("b.drop.p", "b.drop.inference", "key", "n", "on", "x", "__static__"),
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
    assert [line.split()[:2] for line in str(caught.value).splitlines()[1:-1]] == [
        ["head.bias:", "expected"],
        ["head.weight:", "missing"],
        ["steps:", "missing"],
        ["extra:", "unexpected"],
    ]
    with pytest.raises(ValueError, match=r"head\.bias: expected shape"):
        load_state_dict(NET, state, strict=False)
    with pytest.warns(UserWarning, match=r"weight: missing.*\n.*\n  extra") as caught:
        partial = load_state_dict(NET, state | {"head.bias": np.ones(1)}, strict=False)
    assert [warning.filename for warning in caught] == [__file__]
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


@pytest.mark.parametrize("strict", [True, False])
def test_a_load_of_nothing_is_refused(strict):
    like = {"w": jnp.zeros(1)}
    with pytest.raises(ValueError, match=r"(?s)which has 'model\.w'.*nothing would"):
        load_state_dict(like, {"model.w": np.ones(1)}, strict=strict)
    for tree, state, exclude in [(like, {}, None), (like, state_dict(like), "w")]:
        with pytest.raises(ValueError, match="nothing would be loaded"):
            load_state_dict(tree, state, exclude=exclude, strict=strict)
    with pytest.raises(ValueError, match="nothing to save"):
        state_dict(like, exclude="w")


def test_the_error_stays_short_and_names_near_misses():
    like = {f"bn{i}.mean": jnp.zeros(1) for i in range(60)} | {"w": jnp.zeros(1)}
    state = {key.replace("mean", "running_mean"): x for key, x in like.items()}
    with pytest.raises(ValueError, match="exclude=") as caught:
        load_state_dict(like, state)
    text = str(caught.value)
    assert "bn0.mean: missing from the state, which has 'bn0.running_mean'" in text
    assert "55 more missing" in text
    assert "strict" not in text
    assert len(text.splitlines()) < 15
    with pytest.warns(UserWarning, match=r"(?s)55 more missing.*55 more unexp") as one:
        load_state_dict(like, state, strict=False)
    assert len(one) == 1


@pytest.mark.parametrize("strict", [True, False])
def test_raw_values_are_not_taken_for_natural_ones(strict):
    other = {"w": jnp.ones(1)}
    raw, natural = ({key: jnp.ones(())} | other for key in ("rate.raw", "rate"))
    with pytest.raises(ValueError, match=r"has 'rate\.raw'.*unconstr.*build\(params\)"):
        load_state_dict(natural, raw, strict=strict)
    with pytest.raises(
        ValueError, match=r"needs '0\.mu\.rate\.raw'.*0\.1\.0.*changelog"
    ):
        load_state_dict([{"mu": raw}], state_dict([{"mu": natural}]), strict=strict)
    assert_same(load_state_dict(raw, raw, strict=strict), raw)
    assert_same(load_state_dict(natural, raw, exclude="rate"), natural)


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ((2.0, 9.0), (0.0, 1.0)),
        (eqx.nn.Dropout(0.3), eqx.nn.Dropout(0.5)),
        ({"lr": [0.1]}, {"lr": [0.2]}),
        (list(range(300)), [0] * 300),
        ({"ids": list(range(300))}, {"ids": [0] * 300}),
    ],
)
def test_the_numbers_inside_an_auto_field_are_loaded(saved, other):
    saved, like = models.Plain(either=saved), models.Plain(either=other)
    assert_same(load_state_dict(like, state_dict(saved)), saved)
    assert like.either == other


def kernel(marker):
    class Kernel(eqx.Module):
        w: jax.Array = jarp.array(default=1.0)
        setting: object = marker

    return lambda setting: Kernel(setting=setting)


Kind = enum.Enum("Kind", ["RBF", "MATERN"])


@dataclasses.dataclass(frozen=True)
class Options:
    value: object


class TestStaticValues:
    @pytest.mark.parametrize("marker", [jarp.static, eqx.field])
    @pytest.mark.parametrize(
        ("saved", "other"),
        [
            ("rbf", "matern"),
            ((1, 1), (2, 2)),
            (None, 128),
            (128, None),
            (True, 1),
            (Kind.RBF, Kind.MATERN),
            (Options(1), Options(2)),
            (Options([eqx.nn.Dropout(0.1)]), Options([eqx.nn.Dropout(0.2)])),
            ({"a": ["x"]}, {"a": ["y"]}),
            ({"x", "y"}, {"x", "z"}),
            (tuple(map(str, range(300))), tuple(map(str, range(1, 301)))),
            (models.Config(3, ("x",)), models.Config(3, ("y",))),
        ],
    )
    def test_a_difference_is_an_error(self, marker, saved, other):
        options = {"static": True} if marker is eqx.field else {}
        make = kernel(marker(default=None, **options))
        state = state_dict(make(saved))
        assert load_state_dict(make(saved), state).setting == saved
        with pytest.raises(ValueError, match=r"setting\S*: the static value is"):
            load_state_dict(make(other), state, strict=False)
        assert load_state_dict(make(other), state, exclude="setting").setting == other

    @pytest.mark.parametrize(
        ("marker", "saved", "other"),
        [
            (jarp.auto, "rbf", "matern"),
            (jarp.auto, Kind.RBF, Kind.MATERN),
            (jarp.auto, Options(1), Options(2)),
            (jarp.auto, ["x"], ["x", "y"]),
            (jarp.auto, (None, 1), (2, 1)),
            (jarp.auto, ("x", "y"), ("x", 2.0)),
            (jarp.auto, "unit", 2.0),
            (jarp.auto, None, 128),
            (jarp.auto, {1, 2}, {1, 3}),
            (jarp.auto, ("mean", 2.0), ("sum", 2.0)),
            (jarp.auto, ["a"] * 300, ["b"] * 300),
            (jarp.static, list(range(300)), [0] * 300),
        ],
    )
    def test_so_is_one_that_no_array_can_hold(self, marker, saved, other):
        make = kernel(marker(default=None))
        with pytest.raises(ValueError, match=r"setting\S*: the static value is"):
            load_state_dict(make(other), state_dict(make(saved)))

    @pytest.mark.parametrize(
        ("saved", "other"),
        [((5,), (1, 2)), ((), (1,)), (["a", "b"], ["a"]), ([[5]], [[1, 2]])],
    )
    def test_so_is_another_number_of_items(self, saved, other):
        make = kernel(jarp.auto(default=None))
        state = state_dict(make(saved))
        assert load_state_dict(make(saved), state).setting == saved
        with pytest.raises(ValueError, match=r"setting\S*: the static value is"):
            load_state_dict(make(other), state)
        assert load_state_dict(make(other), state, exclude="setting").setting == other
        assert load_state_dict(make(other), {"w": np.ones(())}).setting == other

    def test_a_function_is_not_compared_with_the_none_of_a_filtered_model(self):
        saved, like = (eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(i)) for i in (0, 1))
        state = state_dict(eqx.filter(saved, eqx.is_array))
        assert_same(load_state_dict(like, state), saved)

    def test_the_heads_of_equinox_attention(self):
        key = jax.random.key(0)
        four, two = (eqx.nn.MultiheadAttention(n, 8, key=key) for n in (4, 2))
        state = state_dict(four)
        with pytest.raises(ValueError, match=r"num_heads: .* is 2, but was 4"):
            load_state_dict(two, state)
        prefixed = {f"model.{key}": x for key, x in state.items()}
        assert_same(load_state_dict({"model": four}, prefixed), {"model": four})
        with pytest.raises(ValueError, match=r"model\.num_heads: "):
            load_state_dict({"model": two}, prefixed)
        del state["__static__"]
        assert load_state_dict(two, state).num_heads == 2

    def test_there_is_one_more_key_and_no_string_in_the_clear(self):
        state = state_dict(kernel(jarp.static(default=None))(("sesame", {"open": 1})))
        assert list(state) == ["w", "__static__"]
        assert not any(
            word in state["__static__"].tobytes() for word in (b"sesame", b"open")
        )

    @pytest.mark.parametrize("option", ["compare", "repr"])
    @pytest.mark.parametrize(("saved", "other"), [("a", "b"), (1234, 5678)])
    def test_some_fields_are_skipped(self, option, saved, other):
        make = kernel(jarp.static(default=None, **{option: False}))
        state = state_dict(make(saved))
        assert list(state) == ["w"]
        assert load_state_dict(make(other), state).setting == other

    def test_an_older_file_may_have_a_key_for_a_skipped_number(self):
        make = kernel(jarp.static(default=None, repr=False))
        older = {"w": np.ones(()), "setting": np.array(1234)}
        assert load_state_dict(make(5678), older).setting == 5678

    def test_the_record_is_the_same_in_another_process(self):
        make = "models.Plain(meta=[set('abcdef'), print, {'k': models.Config()}])"
        code = "import models, jarp_eqx as jarp\n"
        code += f"print(jarp.state_dict({make})['__static__'].tobytes().decode())"
        here = state_dict(eval(make))["__static__"].tobytes().decode()
        assert run_python(code).stdout.strip() == here

    def test_the_record_can_be_excluded(self):
        saved, like = (eqx.nn.Linear(1, 1, key=jax.random.key(i)) for i in (0, 1))
        assert list(state_dict(saved, exclude="__static__")) == ["weight", "bias"]
        load = jax.jit(load_state_dict, static_argnames="exclude")
        assert_same(load(like, state_dict(saved), exclude="__static__"), saved)
        with pytest.raises(ValueError, match=r"__static__: this record .* is traced"):
            load(like, state_dict(saved))

    def test_a_damaged_record_is_an_error(self):
        state = state_dict(NET) | {"__static__": np.zeros(3, "u1")}
        with pytest.raises(ValueError, match=r"__static__: .*damaged"):
            load_state_dict(NET, state)


class Adapter(jarp.Module):
    base: eqx.nn.Linear
    lora_a: jax.Array = jarp.array()
    alpha: float = jarp.static(default=8.0)
    config: models.Config = models.Config()
    gain: float = 1.0


def adapted(seed, **options):
    base = eqx.nn.Linear(2, 2, key=jax.random.key(seed))
    return {"q": Adapter(base, [float(seed)], **options), "out": base}


class TestPartialFiles:
    STATE = state_dict(adapted(1, gain=2.0), select="**.lora_*")
    RULES = ("head", "**.bias", "blocks.1", "blocks.*.gain", "**.p", eqx.nn.Linear)

    def test_it_holds_the_chosen_arrays_and_the_settings_beside_them(self):
        assert [key for key, x in self.STATE.items() if x.ndim] == [
            *("q.lora_a", "__static__")
        ]
        like = adapted(2)
        loaded = load_state_dict(like, self.STATE, select="**.lora_*")
        assert (loaded["q"].lora_a, loaded["q"].gain) == (1, 2)
        assert loaded["q"].base is loaded["out"] is like["out"]

    @pytest.mark.parametrize("other", [{"alpha": 32.0}, {"config": models.Config(9)}])
    def test_the_static_values_of_the_holders_are_compared(self, other):
        with pytest.raises(ValueError, match=r"q\.\S+: the static value is"):
            load_state_dict(adapted(2, **other), self.STATE, select="**.lora_*")

    def test_it_is_strict_within_its_choice(self):
        with pytest.raises(ValueError, match=r"out\.weight: missing"):
            load_state_dict(adapted(2), self.STATE, select=["**.lora_*", "out"])
        extra = self.STATE | {"k.lora_a": np.ones(1)}
        with pytest.raises(ValueError, match=r"k\.lora_a: unexpected"):
            load_state_dict(adapted(2), extra, select="**.lora_*")
        with pytest.raises(ValueError, match="matches nothing"):
            state_dict(adapted(1), select="**.lroa_*")

    @pytest.mark.parametrize(
        "select",
        [eqx.nn.Linear, ["q.base", "out"], {"**": True, "q.lora_a": False}],
    )
    def test_a_part_of_a_whole_file(self, select):
        loaded = load_state_dict(adapted(2), state_dict(adapted(1)), select=select)
        assert_same(loaded, jarp.replace(adapted(1), {"q.lora_a": [2.0]}))

    @given(st.lists(st.sampled_from(RULES), min_size=1, max_size=3))
    def test_a_choice_and_the_rest_make_the_whole(self, rules):
        saved, loaded = models.net(1, scale=0.5), models.net(2)
        for choice in ({"select": rules}, {"exclude": rules}):
            loaded = load_state_dict(loaded, state_dict(saved, **choice), **choice)
        assert_same(loaded, saved)

    def test_predicates_trees_of_bools_and_fixed_fields(self):
        decay = models.Decay()
        everything = ["amplitude", "fraction", "offset"]
        assert list(state_dict(decay, select="*")) == everything
        assert list(state_dict(decay, select=eqx.is_array)) == everything
        assert list(state_dict(decay, exclude=jarp.tree.mask(decay))) == ["offset"]
        with pytest.raises(TypeError, match="tree of bools"):
            state_dict([jnp.ones(2)], select={"0": np.array([True, False])})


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
    with pytest.raises(ValueError, match="r: missing"):
        jarp.load_state_dict(like | {"w": jnp.ones(1)}, {"w": np.ones(1)})
