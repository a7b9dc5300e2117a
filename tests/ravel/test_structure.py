import copy
import gc
import pickle
import tracemalloc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from support import assert_same, compilations, counted

import jarp_eqx as jarp
from jarp_eqx._ravel import _kernels

MLP = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))


@pytest.fixture(autouse=True, params=["compiled", "host"])
def placement(request, monkeypatch):
    """Run every test on both the path for few leaves and the one for many."""
    if request.param == "host":
        monkeypatch.setattr(_kernels, "MAX_COMPILED_LEAVES", 0)


def round_trip(tree, **options):
    flat, structure = jarp.ravel(tree, **options)
    return structure.unravel(flat)


MIXED = {
    "f": jnp.array([0.1, -2.5]),
    "i": jnp.array([[-3, 2**24]]),
    "b": jnp.array([True, False]),
    "h": jnp.array(1.5, jnp.bfloat16),
    "c": jnp.array([1 + 2j, -3j]),
}


@pytest.mark.parametrize("split_complex", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_mixed_dtypes_come_back(split_complex, wrap):
    result = wrap(lambda tree: round_trip(tree, split_complex=split_complex))(MIXED)
    assert_same(result, MIXED)


def test_split_complex_gives_a_real_vector():
    flat, structure = jarp.ravel(
        {"z": MIXED["c"], "r": jnp.ones(())}, split_complex=True
    )
    assert_same(flat, jnp.array([1.0, 1, 2, 0, -3]))
    assert structure.names == ["r", "z[0].real", "z[0].imag", "z[1].real", "z[1].imag"]
    assert structure.broadcast({"r": 0, "z": 2}).tolist() == [0, 2, 2, 2, 2]
    assert structure.broadcast({"r": 0, "z": 1j}).tolist() == [0, 0, 1, 0, 1]
    infinite = structure.unravel([0, 1, np.inf, 0, 0])["z"][0]
    assert (infinite.real, infinite.imag) == (1, np.inf)


TOO_FINE = {"n": jnp.int32(16777217), "x": jnp.float32(0.5)}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jarp.filter_jit])
def test_an_integer_that_would_be_rounded_is_an_error(wrap):
    with pytest.raises((ValueError, RuntimeError), match=r"n holds an int32.*select="):
        jax.block_until_ready(wrap(lambda tree: jarp.ravel(tree)[0])(TOO_FINE))


def test_leaving_the_integer_out():
    flat, structure = jarp.ravel(TOO_FINE, select=eqx.is_inexact_array)
    assert structure.size == 1
    assert_same(structure.unravel(flat), TOO_FINE)


@pytest.mark.parametrize("other", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_exactly_the_lossy_integers_are_refused(dtype, other):
    limits = np.iinfo(dtype)
    near = [
        sign * 2**p + d
        for p in (0, 8, 11, 16, 24, 31)
        for d in (-1, 0, 1, 2)
        for sign in (1, -1)
    ]
    for n in [v for v in [*near, limits.max] if limits.min <= v <= limits.max]:
        tree = [jnp.array(n, dtype), jnp.zeros((), other)]
        with np.errstate(over="ignore"):
            held = np.array(n).astype("int32" if other == "int8" else jnp.dtype(other))
        if float(held) == n:
            assert_same(round_trip(tree), tree)
        else:
            with pytest.raises(ValueError, match="cannot hold exactly"):
                jarp.ravel(tree)


def test_a_wide_numpy_integer_is_not_wrapped():
    with pytest.raises(ValueError, match=r"a\.n: 1099511627776 does not fit int32"):
        jarp.ravel({"a": {"n": np.array(2**40)}})
    kept = round_trip([np.array(2**40), jnp.ones(1)], select=eqx.is_inexact_array)
    assert kept[0] == 2**40


def test_keys_and_other_arrays_stay_in_the_structure():
    tree = {"key": jax.random.key(0), "x": jnp.ones(2), "s": np.array(["a"])}
    for options in ({}, {"select": True}, {"select": lambda _: True}):
        assert jarp.ravel(tree, **options)[0].shape == (2,)
        assert_same(round_trip(tree, **options), tree)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4", "bool"])
def test_entries_are_in_row_major_order_whatever_the_memory_layout(dtype):
    square = np.array([[0, 1], [0, 0]]).astype(jnp.dtype(dtype))
    for leaf in (square.T, jnp.asarray(square).T):
        assert jarp.ravel([leaf])[0].tolist() == [0, 0, 1, 0]


def test_numpy_arrays_go_in():
    assert jarp.ravel({"a": jnp.array(1.0), "k": np.array(1.0)})[1].size == 2


def test_a_lone_array():
    structure = jarp.ravel(jnp.ones((2, 2)))[1]
    assert structure.is_leaf
    assert not jarp.ravel([jnp.ones(1)])[1].is_leaf
    square = structure.unravel(np.arange(4.0))
    assert_same(square, jnp.arange(4.0).reshape(2, 2))
    assert structure.ravel(jnp.ones((5, 2, 2))).shape == (5, 4)
    assert structure.unravel(jnp.ones((5, 4))).shape == (5, 2, 2)
    for use in (structure.unravel, structure.ravel):
        with pytest.raises(ValueError, match=r"\(7,\)"):
            use(np.arange(7.0))


def test_batch_axes():
    structure = jarp.ravel({"a": jnp.ones(2), "b": jnp.ones(()), "m": "m"})[1]
    tree = structure.unravel(jnp.ones((4, 3)))
    assert (tree["a"].shape, tree["b"].shape) == ((4, 2), (4,))
    draws = jnp.arange(24.0).reshape(2, 4, 3)
    assert_same(structure.ravel(structure.unravel(draws)), draws)
    assert structure.ravel(structure.unravel(jnp.ones((0, 3)))).shape == (0, 3)


@pytest.mark.parametrize(
    "tree", [{}, None, "a", {"m": ("a", 1)}, [jnp.ones((0, 3)), "m"]]
)
def test_nothing_to_ravel(tree):
    flat, structure = jarp.ravel(tree)
    assert (
        flat.shape
        == structure.ravel(tree).shape
        == structure.broadcast(1).shape
        == (0,)
    )
    assert_same(structure.unravel(flat), tree)


def test_dict_order_comes_back():
    tree = {"z": jnp.ones(1), "a": jnp.zeros(1)}
    assert jarp.ravel(tree)[0].tolist() == [0, 1]
    assert list(round_trip(tree)) == ["z", "a"]


def test_python_floats():
    tree = {"k": 2.0, "n": 3}
    with pytest.raises(ValueError, match=r"select=eqx\.is_inexact_array_like"):
        jarp.ravel(tree)
    for select in (eqx.is_inexact_array_like, {"k": True, "n": False}, float):
        flat, structure = jarp.ravel(tree, select=select)
        assert_same(structure.unravel(2 * flat), {"k": jnp.float32(4), "n": 3})
        assert structure.ravel({"k": 5.0, "n": 3}).tolist() == [5]


def test_a_prefix_of_bools_freezes():
    mask = eqx.tree_at(lambda m: m.layers[0], jax.tree.map(lambda _: True, MLP), False)
    flat, structure = jarp.ravel(MLP, select=mask)
    assert structure.slices == {
        "layers.1.weight": slice(0, 3),
        "layers.1.bias": slice(3, 4),
    }
    changed = structure.unravel(0 * flat)
    assert_same(changed.layers[0], MLP.layers[0])
    assert not changed.layers[1].weight.any()


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ({"a": {"c": True}}, r"'a\.c' matches nothing.*'a\.b'"),
        ({"a": 1}, r"tree of bools, but has 1 for a"),
    ],
)
def test_a_bad_select(select, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jarp.ravel({"a": {"b": jnp.ones(1)}}, select=select)


def test_unravel_rounds_to_the_nearest_integer_that_fits():
    structure = jarp.ravel([jnp.zeros(4, "int8"), jnp.zeros(2, bool), jnp.zeros(1)])[1]
    ints, flags, _ = structure.unravel(jnp.array([0.9, -1.6, 300, -300, 0.2, 0.8, 0]))
    assert (ints.tolist(), flags.tolist()) == ([1, -2, 127, -128], [False, True])


def test_unravel_keeps_the_precision_of_a_numpy_vector():
    structure = jarp.ravel([jnp.int32(0), jnp.float32(0)])[1]
    assert structure.unravel(np.array([16777217.0, 0]))[0] == 16777217


def test_unravel_takes_a_memory_mapped_vector(tmp_path):
    np.save(tmp_path / "flat.npy", np.arange(2.0))
    flat = np.load(tmp_path / "flat.npy", mmap_mode="r")
    assert_same(jarp.ravel([jnp.ones(2)])[1].unravel(flat), [jnp.arange(2.0)])


def test_unravel_copies_a_numpy_vector():
    structure = jarp.ravel([jnp.zeros(1024)])[1]
    vectors = [np.zeros(1024, "f4") for _ in range(16)]  # some will be aligned
    trees = list(map(structure.unravel, vectors))
    for vector in vectors:
        vector += 1
    assert not any(tree[0].any() for tree in trees)


def test_unravel_with_a_dtype():
    flat, structure = jarp.ravel([jnp.int32(1), jnp.complex64(1j)])
    expected = [jnp.float16(1.5), jnp.complex64(1.5j)]
    assert_same(structure.unravel(1.5 * flat, jnp.float16), expected)


@pytest.mark.parametrize(
    "tree",
    [
        MLP,
        jnp.ones((2, 3)),
        np.float32(1),
        [jnp.ones(3)],
        [[np.float32(1), np.float32(2)]],
        (jnp.ones(()), jnp.ones(())),
        {"w": np.ones(2, "f4"), "key": jax.random.key(0), "unit": "m"},
    ],
)
@pytest.mark.parametrize("jit", [lambda f: f, jarp.filter_jit])
def test_unravel_gives_a_matching_tree_back(tree, jit):
    structure = jarp.ravel(tree)[1]
    assert jit(lambda tree: structure.unravel(tree) is tree)(tree)


def test_a_batch_of_trees_matches_and_what_can_be_read_as_vectors_is():
    structure = jarp.ravel({"w": jnp.ones(2), "n": jnp.ones(())}, exclude="n")[1]
    batch = structure.unravel(jnp.zeros((3, 2)))
    assert structure.unravel(batch) is batch
    row = jnp.ones((1, 3))
    assert jarp.ravel(row)[1].unravel(row).shape == (1, 1, 3)
    pair = jarp.ravel([jnp.ones(()), jnp.int32(1)])[1]
    assert_same(pair.unravel([2.0, 3.0]), [jnp.float32(2), jnp.int32(3)])


@pytest.mark.parametrize(
    ("change", "where"),
    [
        ({"w": jnp.ones(3)}, r"w: shape"),
        ({"w": None}, r"w: structure"),
        ({"w": 1.0}, r"w was an array"),
        ({"unit": "km"}, r"unit: metadata"),
        ({"more": 1}, "more"),
    ],
)
def test_unravel_says_where_a_tree_does_not_match(change, where):
    tree = {"w": jnp.ones(2), "unit": "m"}
    with pytest.raises((TypeError, ValueError), match=where):
        jarp.ravel(tree)[1].unravel(tree | change)


def test_unravel_refuses_a_tree_of_another_dtype_than_was_asked_for():
    tree = {"w": jnp.ones(2)}
    structure = jarp.ravel(tree)[1]
    assert structure.unravel(tree, "float32") is tree
    with pytest.raises(TypeError, match=r"w is float32.*structure\.ravel"):
        structure.unravel(tree, "float16")


def test_a_vector_is_never_taken_for_a_tree():
    flat, structure = jarp.ravel(MLP)
    with pytest.raises(ValueError, match="vector of 1 entries"):
        jarp.ravel(jnp.ones(()))[1].unravel(jnp.ones(5))
    with pytest.raises(ValueError, match="use unravel"):
        structure.ravel(flat)
    assert jarp.ravel(jnp.ones(()))[1].ravel(jnp.ones(1)).shape == (1, 1)


def test_gradients():
    tree = {"model": MLP, "n": jnp.array(2), "label": "a"}
    flat, structure = jarp.ravel(tree)

    def loss(tree):
        return tree["model"](jnp.ones(2))[0] * tree["n"].astype(float)

    through_vector = jax.grad(lambda flat: loss(structure.unravel(flat)))(flat)
    assert_same(
        structure.ravel(jarp.filter_grad(loss)(tree)), through_vector, rtol=1e-6
    )
    assert through_vector[structure.slices["n"]] == 0
    grads = jax.grad(lambda x: (jarp.ravel({"x": x, "n": tree["n"]})[0] ** 2).sum())
    assert grads(3.0) == 6


RECORDED = {"a": jnp.ones(2), "b": jnp.ones(1), "m": models.Plain(None, 1), "k": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": jnp.ones(1), "b": jnp.ones(2)}, r"a: shape differs, \(2,\) vs \(1,\)"),
        ({"a": jnp.ones((3, 2))}, r"b: shape differs, \(3, 1\) vs \(1,\)"),
        ({"k": 1.0}, "k: metadata differs, 1 vs 1.0"),
        ({"m": models.Plain(None, 2)}, r"m\.meta: metadata differs, 1 vs 2"),
        ({"extra": 1}, "structure differs.*extra"),
        ({"b": [jnp.ones(1)]}, r"b was an array of shape \(1,\)"),
        ({"b": "text"}, "b was an array"),
    ],
)
def test_a_mismatch_gives_its_path_and_both_sides(change, message):
    structure = jarp.ravel(RECORDED)[1]
    with pytest.raises((TypeError, ValueError), match=message):
        structure.ravel(RECORDED | change)


def test_values_that_the_vector_cannot_hold():
    structure = jarp.ravel({"n": jnp.int32(1)})[1]
    with pytest.raises(TypeError, match="n was int32 but is float32"):
        structure.ravel({"n": 1.5})
    with pytest.raises(TypeError, match="without loss"):
        structure.unravel([1j])
    with pytest.raises(ValueError, match="n holds"):
        jarp.ravel({"n": jnp.ones(())})[1].ravel({"n": 16777217})
    with pytest.raises(TypeError, match="no common dtype"):
        jarp.ravel([jnp.ones(1, jnp.float8_e4m3fn), jnp.ones(1)])


def test_names_slices_and_broadcast():
    structure = jarp.ravel({"w": jnp.ones((1, 2)), "b": [jnp.int32(1)], "m": "m"})[1]
    assert (structure.size, structure.dtype) == (3, jnp.float32)
    assert structure.names == ["b.0", "w[0,0]", "w[0,1]"]
    assert structure.slices == {"b.0": slice(0, 1), "w": slice(1, 3)}
    assert_same(structure.broadcast(2), jnp.full(3, 2.0))
    bounds = {"w": np.array([1.0, 2.0]), "b": -np.inf, "m": None}
    assert structure.broadcast(bounds).tolist() == [-np.inf, 1, 2]
    assert jax.jit(structure.broadcast)(0.5).tolist() == [0.5] * 3
    assert jarp.ravel(jnp.int32(1))[1].broadcast(np.inf) == np.inf
    with pytest.raises(ValueError, match=r"w: cannot broadcast.*\(1, 2\)"):
        structure.broadcast(bounds | {"w": np.ones(3)})
    with pytest.raises(TypeError, match="w: expected a scalar"):
        structure.broadcast(bounds | {"w": "wide"})


def test_broadcast_takes_large_bounds_and_lists():
    structure = jarp.ravel({"a": jnp.ones(2)})[1]
    assert structure.broadcast({"a": [2**31, 1e300]}).tolist() == [2**31, np.inf]
    assert structure.broadcast(10**9 + 1).tolist() == [1e9] * 2


def test_arrays_left_out_come_back_exactly_under_jit():
    tree = {"x": jnp.ones(1), "id": np.array([2**40]), "name": np.array(["a"])}
    flat, structure = jarp.ravel(tree, select=eqx.is_inexact_array)
    seen = []
    jax.jit(lambda s: seen.append(s.unravel(flat) | {"x": None}))(structure)
    assert_same(seen, [tree | {"x": None}])
    assert pickle.loads(pickle.dumps(structure)) == structure


def test_leaves_are_never_weakly_typed():
    structure = jarp.ravel([jnp.ones(2)])[1]
    assert not structure.unravel(jnp.full(2, 2.0))[0].weak_type


def test_a_marked_module_of_bools_selects():
    tree = models.Plain(1.0, either=jnp.ones(2))
    assert (
        jarp.ravel(tree, select=models.Plain(False, either=jnp.array(True)))[1].size
        == 2
    )


def test_paths_that_read_alike_stay_apart():
    tree = {"a.b": jnp.ones(1), "a": {"b": jnp.ones(1)}}
    assert list(jarp.ravel(tree)[1].slices) == ["['a']['b']", "['a.b']"]


def like(seed, **options):
    return jarp.ravel(
        {"w": jnp.full(2, seed, float), "n": jnp.int32(seed), "m": "m"}, **options
    )


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit, jarp.filter_jit])
def test_like_structures_share_a_compilation(jit):
    body = counted(lambda flat, structure: structure.unravel(flat)["n"])
    f = jit(body)
    assert [f(*like(n, select=eqx.is_inexact_array)) for n in (1, 2)] == [1, 2]
    assert len(body.calls) == 1


def test_equality_hash_and_immutability():
    a, b = like(1)[1], like(2)[1]
    assert a == b
    assert len({a, b, jarp.ravel(jnp.ones(3))[1]}) == 2
    frozen = [like(n, select=eqx.is_inexact_array)[1] for n in (1, 1, 2)]
    assert frozen[0] == frozen[1] != frozen[2]
    with pytest.raises(TypeError, match="not hashable"):
        hash(frozen[0])
    with pytest.raises(AttributeError, match="immutable"):
        a.size = 1


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_copies(clone):
    tree = {"z": MLP, "key": jax.random.key(0), **MIXED}
    flat, structure = jarp.ravel(tree, split_complex=True)
    assert clone(structure) == structure
    assert_same(clone(structure).unravel(flat), tree)
    assert list(clone(structure).unravel(flat)) == list(tree)


def test_under_vmap_and_x64():
    rows = {"x": jnp.arange(6.0).reshape(3, 2), "n": jnp.arange(3)}
    assert_same(jax.vmap(round_trip)(rows), rows)
    with jax.enable_x64():
        tree = [np.array(2**40 + 1), np.array(0.1), np.float32(1)]
        assert jarp.ravel(tree)[0].dtype == jnp.float64
        assert_same(round_trip(tree), tree)


def test_a_structure_holds_no_data_and_no_object_per_entry():
    array = jnp.ones(1_000_000)
    alive = weakref.ref(array)
    jarp.ravel({"x": array})
    tracemalloc.start()
    vector, structure = jax.block_until_ready(jarp.ravel({"x": array}))
    del array, vector
    jax.block_until_ready(
        jnp.ones(1) + 1
    )  # JAX lets go of host buffers at a later call
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (alive(), structure.size) == (None, 1_000_000)
    assert held < 100_000


def test_many_leaves_need_few_compilations():
    tree = jax.device_put([np.full(i % 3, i, "f4") for i in range(3000)])
    with compilations() as seen:
        result = round_trip(tree)
    assert len(seen) <= 4
    assert all(isinstance(leaf, jax.Array) for leaf in result)
    assert_same(result, tree)


def test_many_alike_leaves_with_batch_axes_and_mixed_dtypes():
    tree = [
        jax.tree.map(jnp.roll, MIXED | {"h": jnp.ones(1)}, dict.fromkeys(MIXED, i))
        for i in range(33)
    ]
    flat, structure = jarp.ravel(tree, split_complex=True)
    assert_same(structure.unravel(flat), tree)
    batch = structure.unravel(jnp.stack([0 * flat, flat]))
    assert_same(jax.tree.map(lambda leaf: leaf[1], batch), tree)


def test_arrays_stay_on_their_device():
    device = jax.devices("cpu")[1]
    flat, structure = jarp.ravel(jax.device_put([jnp.ones(2)] * 33 + [1.0], device))
    assert all(x.devices() == {device} for x in (flat, *structure.unravel(flat)))


@st.composite
def arrays(draw):
    shape = draw(st.sampled_from([(), (0,), (2,), (2, 1)]))
    dtype = draw(
        st.sampled_from(["bool", "uint8", "int32", "float16", "float32", "complex64"])
    )
    values = np.random.default_rng(draw(st.integers(0, 9))).uniform(0, 100, shape)
    return draw(st.sampled_from([jnp.asarray, np.asarray]))(
        np.asarray(values).astype(dtype)
    )


def trees(leaves):
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ba"), inner)
        ),
        max_leaves=4,
    )


@given(trees(arrays() | st.sampled_from([None, "m", 1])), st.booleans())
def test_round_trip_is_a_law(tree, split_complex):
    flat, structure = jarp.ravel(tree, split_complex=split_complex)
    assert_same(structure.unravel(flat), tree)
    assert_same(structure.ravel(tree), flat)
    assert len(structure.names) == structure.size == len(flat)


@given(trees(arrays()))
def test_the_vector_is_that_of_ravel_pytree(tree):
    with jax.numpy_dtype_promotion("standard"):
        expected, _ = ravel_pytree(tree)
    assert_same(jarp.ravel(tree)[0], expected)


def test_a_structure_that_is_used_often_still_checks_each_tree():
    tree = {"w": jnp.ones((2, 3)), "layer": models.layer(), "k": 1}
    flat, structure = jarp.ravel(tree)
    for _ in range(4):
        assert_same(structure.ravel(tree), flat)
    for change in (
        {"w": jnp.ones((3, 2))},
        {"k": 1.0},
        {"layer": models.layer(gain=2.0)},
    ):
        with pytest.raises(ValueError, match="does not match"):
            structure.ravel(tree | change)
    with pytest.raises(TypeError, match="was an array"):
        structure.ravel(tree | {"w": "text"})
    assert not structure.ravel(tree | {"w": None})[-6:].any()


def test_a_float_that_would_overflow_the_vector_is_refused():
    structure = jarp.ravel({"w": jnp.ones(2, "float16")})[1]
    assert structure.ravel({"w": jnp.array([0.5, np.inf])}).tolist() == [0.5, np.inf]
    with pytest.raises(ValueError, match=r"w holds .* the float16 vector cannot"):
        structure.ravel({"w": jnp.array([0.5, 1e6])})
