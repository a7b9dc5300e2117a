import copy
import dataclasses
import io
import pickle
import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import Plain
from support import assert_same, counted, run_python

import jarp_eqx as jarp


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2, np.int32(2)),
        (2.5, np.float32(2.5)),
        (True, np.True_),
        (1j, np.complex64(1j)),
        (np.arange(2.0), np.arange(2, dtype="f4")),
        (np.float16(1), np.float16(1)),
        ([[1, 2.0]], np.array([[1, 2]], "f4")),
        ([], np.zeros(0, "f4")),
        (jnp.asarray(1.0), np.float32(1)),
    ],
)
def test_array_makes_one_strongly_typed_array(value, expected):
    x = Plain(value).x
    assert isinstance(x, jax.Array)
    assert not x.weak_type
    assert_same(x, expected)


def test_array_keeps_other_trees_and_converts_their_leaves():
    x = Plain({"z": (1.0, None), "a": [jnp.ones(1), 2], "m": [1, 2]}).x
    assert list(x) == ["z", "a", "m"]
    expected = {
        "z": (np.float32(1), None),
        "a": [jnp.ones(1), np.int32(2)],
        "m": np.array([1, 2], "i4"),
    }
    assert_same(x, expected)


@pytest.mark.parametrize(
    "value", [None, jax.ShapeDtypeStruct((2,), "f4"), jax.random.key(0)]
)
def test_array_lets_these_pass(value):
    assert Plain(value).x is value


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ("a", TypeError, r"Plain\.x: expected numbers"),
        ({"k": [1, "a"]}, TypeError, r"Plain\.x\.k\.1: expected numbers"),
        (np.array(["a"]), TypeError, "expected numbers"),
        (np.array([2**40]), ValueError, r"Plain\.x: 1099511627776 does not fit int32"),
        (2**31, ValueError, "jax_enable_x64"),
        ([1, 2**70], ValueError, "does not fit"),
        (1e300, ValueError, "does not fit float32"),
        ([[1], [1, 2]], ValueError, "differ in length"),
    ],
)
def test_array_refuses(value, error, message):
    with pytest.raises(error, match=message):
        Plain(value)


def test_array_takes_wide_integers_with_x64():
    with jax.enable_x64():
        assert Plain(np.array([2**40])).x.tolist() == [2**40]


def test_array_does_not_share_the_memory_of_numpy():
    sources = [np.zeros(1024, "f4") for _ in range(16)]  # some will be aligned
    modules = [Plain(source) for source in sources]
    for source in sources:
        source += 1
    assert not any(module.x.any() for module in modules)


def test_options_and_defaults():
    class Many(eqx.Module):
        a: jax.Array = jarp.array(default=[1.0, 2.0])
        b: jax.Array = jarp.array(factory=lambda: 3, converter=lambda v: v + 1)
        c: list = jarp.static(default=[], repr=False, metadata={"unit": "m"})
        d: tuple = jarp.auto(default_factory=list, converter=tuple, kw_only=True)
        e: float = jarp.field(default=1.0)
        f: str = jarp.field(static="auto", default="f")
        g: int = eqx.field(static=True, default=1)
        h: float = 2.0

    many = Many()
    assert_same(jax.tree.leaves(many), [jnp.array([1.0, 2.0]), np.int32(4), 1.0, 2.0])
    assert repr(Many(f="x")).endswith("Many(a=f32[2], b=i32[], d=(), f='x')")
    assert many.c is not Many().c
    assert dataclasses.fields(Many)[2].metadata["unit"] == "m"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jarp.array(defualt=1), "'defualt'; the options are default"),
        (lambda: jarp.auto(default=1, factory=int), "only one of default and factory"),
        (lambda: jarp.field(static="yes"), "False, True or 'auto'"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@dataclasses.dataclass(frozen=True)
class Holder:
    value: object


@pytest.mark.parametrize(
    "value",
    [jnp.ones(1), np.int32(1), {"k": [np.ones(1)]}, Holder(jnp.ones(1)), Plain()],
)
def test_static_refuses_arrays_anywhere(value):
    with pytest.raises(
        TypeError, match=r"Plain\.meta is metadata, but holds the array"
    ):
        Plain(meta=value)


def test_static_refuses_what_could_change_unnoticed():
    with pytest.raises(TypeError, match=r"Plain\.meta .* unhashable bytearray"):
        Plain(meta=bytearray(1))


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit, jarp.filter_jit])
@pytest.mark.parametrize("name", ["meta", "either"])
class TestMetadataUnderJit:
    def test_type_and_sign_retrace_and_nan_does_not(self, jit, name):
        body = counted(lambda m: m.x * getattr(m, name))
        f = jit(body)
        with jax.numpy_dtype_promotion("standard"):
            f(Plain(2**30, **{name: 4}))
            assert f(Plain(2**30, **{name: 4.0})) == 4294967296.0
        for _ in range(3):
            f(Plain(**{name: float("nan")}))
        assert len(body.calls) == 3

    def test_a_change_in_place_retraces(self, jit, name):
        f = jit(lambda m: m.x * sum(getattr(m, name)["k"]))
        mine = {"k": [1]}
        module = Plain(**{name: mine})
        assert getattr(module, name) is mine
        assert f(module) == 1
        mine["k"].append(2)
        assert f(module) == 3
        getattr(module, name)["k"].append(3)
        assert f(module) == 6
        assert f(Plain(**{name: {"k": [1]}})) == 1

    def test_a_change_in_place_does_not_reach_the_cache(self, jit, name):
        identity = jit(lambda m: m)
        first = Plain(**{name: [1]})
        result = identity(first)
        getattr(first, name).append("input")
        getattr(result, name).append("output")
        assert getattr(identity(Plain(**{name: [1]})), name) == [1]
        assert getattr(identity(result), name) == [1, "output"]


def test_copies_see_a_change_in_place_and_then_go_their_own_way():
    module = Plain(meta=[1])
    module.meta.append(2)
    copies = [
        copy.copy(module),
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
    ]
    module.meta.append(3)
    assert [other.meta for other in copies] == [[1, 2]] * 3


@dataclasses.dataclass
class Noted:
    note: object = dataclasses.field(compare=False)


@pytest.mark.parametrize("name", ["meta", "either"])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: ({"k": x},)])
def test_copies_see_a_change_to_a_field_that_is_not_compared(name, wrap):
    def note(module):
        return jax.tree.leaves(getattr(module, name))[0].note

    noted = Noted(1.0)
    module = Plain(**{name: wrap(noted)})
    structure = jax.tree.structure(module)
    for route in (lambda m: jax.tree.map(jnp.sin, m), copy.copy, through_a_pickle):
        noted.note += 2.0
        assert note(route(module)) == noted.note
    assert jax.tree.structure(module) == structure


def through_a_pickle(module):
    return pickle.loads(pickle.dumps(module))


def test_an_argument_that_contains_itself_is_refused_and_leaves_jax_usable():
    run_python("""
        import jax, jax.numpy as jnp, models, pytest

        cycle = {"a": 1, "b": 2}
        cycle["self"] = cycle
        for call in (
            lambda: models.layer(name=cycle),
            lambda: models.layer(gain=cycle),
            lambda: models.Config(cycle),
            lambda: setattr(models.layer(), "name", cycle),
            lambda: setattr(models.layer(), "gain", cycle),
        ):
            with pytest.raises(RecursionError, match="contains itself"):
                call()
            assert jax.jit(lambda t: t["x"] + t["y"])({"x": 1, "y": 2}) == 3
    """)


def test_an_own_init_takes_arguments_that_are_no_pytrees():
    class Count(jarp.Module):
        n: int

        def __init__(self, items):
            self.n = len(items)

    assert Count({1: "keys that", "2": "cannot be sorted"}).n == 2


class Marked(eqx.Module):
    w: jax.Array = jarp.auto()
    b: jax.Array = jarp.auto()


class Unmarked(eqx.Module):
    w: jax.Array
    b: jax.Array


def only_w(m):
    return eqx.tree_at(lambda m: m.b, jax.tree.map(lambda _: True, m), False)


def multi_transform(m):
    labels = eqx.tree_at(lambda m: m.b, jax.tree.map(lambda _: "train", m), "freeze")
    rules = {"train": optax.sgd(0.5), "freeze": optax.set_to_zero()}
    optimiser = optax.multi_transform(rules, labels)
    return optimiser.update(m, optimiser.init(m))[0]


@pytest.mark.parametrize(
    "use",
    [
        lambda m: eqx.partition(m, only_w(m))[0],
        lambda m: eqx.combine(*eqx.partition(m, only_w(m))),
        lambda m: eqx.filter_grad(lambda m: (m.w * m.b).sum())(m),
        lambda m: eqx.tree_at(lambda m: m.w, m, jnp.zeros(3)),
        lambda m: jax.vmap(lambda m: m, (jax.tree.map(lambda _: 0, m),))(m),
        lambda m: jax.eval_shape(lambda m: m, m),
        multi_transform,
    ],
)
def test_auto_arrays_act_as_plain_fields(use):
    marked, plain = (
        use(cls(jnp.ones(2), jnp.arange(2.0))) for cls in (Marked, Unmarked)
    )
    assert_same((marked.w, marked.b), (plain.w, plain.b))


def test_auto_numpy_array_is_serialised():
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, Plain(either=np.arange(3)))
    file.seek(0)
    loaded = eqx.tree_deserialise_leaves(file, Plain(either=np.zeros(3, int)))
    assert_same(loaded.either, np.arange(3))


def test_auto_strings_pass_plain_jit():
    assert jax.jit(lambda m: m)(Plain(either=("a", "b"))).either == ("a", "b")


values = st.sampled_from(
    [None, 1, "a", ("a", 1), [], [1], jnp.ones(1), (np.ones(1), "a")]
)


@given(values, st.sampled_from([0, "leaf", jnp.ones(2), object(), 1.5]))
def test_map_keeps_the_structure_whatever_it_puts_in(value, leaf):
    module = Plain(either=value)
    mapped = jax.tree.map(lambda _: leaf, module)
    assert jax.tree.structure(mapped) == jax.tree.structure(module)
    assert mapped.x is leaf


@pytest.mark.parametrize("base", [eqx.Module, jarp.Module])
def test_post_init_sees_arrays_and_unflatten_runs_no_user_code(base):
    class Doubled(base):
        x: jax.Array = jarp.array()
        y: jax.Array = jarp.array(converter=lambda v: v + 1)

        def __post_init__(self):
            self.x = 2 * self.x

    module = jax.tree.map(lambda leaf: leaf, Doubled([1.0, 2.0], 0))
    assert (module.x.tolist(), module.y) == ([2, 4], 1)


def test_equinox_flattens_from_the_instance_dict():
    """The markers rest on this: JAX must see the box, and not what reading gives."""
    module = Plain(either="a")
    children, _ = jax.tree_util.flatten_one_level(module)
    assert children[1] is vars(module)["either"]
    assert children[1] != module.either


def test_an_own_getattribute_and_a_dataclass_mixin_keep_working():
    @dataclasses.dataclass(init=False)
    class Mixin:
        name: str = jarp.static()

    class Own(Mixin, eqx.Module):
        k: int = jarp.auto()

        def __getattribute__(self, name):
            return 7 if name == "seven" else super().__getattribute__(name)

    module = Own("a", 1)
    assert (module.name, module.k, module.seven) == ("a", 1, 7)


def test_an_array_put_into_static_metadata_later_is_an_error():
    module = Plain(meta=[1])
    module.meta[0] = np.ones(1)
    with pytest.raises(
        TypeError, match=r"Plain\.meta is metadata, but holds the array"
    ):
        jarp.filter_jit(lambda m: m)(module)


@pytest.mark.parametrize("value", [{"f": jax.nn.relu}, eqx.nn.Lambda(jnp.tanh)])
def test_functions_of_jax_pickle_inside_metadata(value):
    assert pickle.loads(pickle.dumps(Plain(either=value))).either == value


@pytest.mark.parametrize("base", [jarp.Module, eqx.Module])
def test_a_marker_inside_annotated_is_refused(base):
    def define_and_build():
        class Wrong(base):
            x: typing.Annotated[jax.Array, jarp.array(trainable=False)]

        Wrong(jnp.ones(1))  # Python 3.14 may not evaluate the annotation before this

    with pytest.raises(ValueError, match="after the equals sign"):
        define_and_build()


def test_a_marker_inside_a_string_annotation_is_refused():
    class Wrong(jarp.Module):
        x: "typing.Annotated[jax.Array, jarp.array(trainable=False)]"

    with pytest.raises(ValueError, match=r"(?s)after the equals sign.*Wrong\.x"):
        Wrong(jnp.ones(1))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_list_of_scalars_is_one_array_even_if_some_are_traced(transform):
    class Holder(eqx.Module):
        x: jax.Array = jarp.array()

    assert transform(lambda a: Holder([a, 2.0]).x * 2)(1.0).tolist() == [2, 4]
    assert transform(lambda a: Holder([[a], [a]]).x)(1.0).shape == (2, 1)
    assert jax.grad(lambda a: Holder([a, 2.0]).x.prod())(1.0) == 2


def test_a_list_of_scalars_stays_one_if_the_annotation_asks_for_that():
    class Holder(jarp.Module):
        xs: list[jax.Array] = jarp.array()

    assert_same(Holder([jnp.float32(1), 2.0]).xs, [jnp.float32(1), jnp.float32(2)])


@pytest.mark.parametrize("value", [1e-50, -1e-40, [0.0, 1e-50], np.array([1e-50j])])
def test_a_value_of_which_nothing_is_left_is_refused(value):
    class Holder(eqx.Module):
        x: jax.Array = jarp.array()

    with pytest.raises(ValueError, match=r"Holder\.x: .* does not fit .*64-bit"):
        Holder(value)
    assert Holder([1.0, 1e-50]).x.tolist() == [1, 0]
    with jax.enable_x64():
        assert np.array_equal(Holder(value).x, value)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize(("dtype", "number"), [("f2", 1e10), ("i1", 300), ("u1", -1)])
def test_a_number_must_fit_the_arrays_in_its_list(transform, dtype, number):
    class Holder(eqx.Module):
        x: jax.Array = jarp.array()

    one = jnp.ones((), dtype)
    with pytest.raises(ValueError, match=rf"Holder\.x: .* does not fit {one.dtype}"):
        transform(lambda a: Holder([a, number]))(one)
    assert_same(Holder([one, 2]).x, jnp.array([1, 2], dtype))
