"""`select` and `broadcast` by pattern, entry masks, and fixed fields."""

import pickle
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import assert_same, counted

import jarp_eqx as jarp

X = np.arange(6, dtype="f4").reshape(3, 2)
MESH = models.Mesh(X, [7.0, 8.0])
FREE = np.array([[False], [True], [True]])


def names(tree, select):
    return jarp.ravel(tree, select=select)[1].names


@pytest.mark.parametrize(
    ("select", "paths"),
    [
        ("x", ["x"]),
        (["k", "x"], ["x", "k"]),
        (("k",), ["k"]),
        ({"**": True, "x": False}, ["k"]),
        ({"x": False, "**": True}, ["x", "k"]),
        ({"*": lambda leaf: leaf.ndim == 1}, ["k"]),
        ({"x": np.ones(2, bool), "k": np.zeros(2, bool)}, ["x"]),
    ],
)
def test_patterns(select, paths):
    flat, structure = jarp.ravel(MESH, select=select)
    assert list(structure.slices) == paths
    assert_same(structure.unravel(flat), MESH)


def test_a_python_float_goes_in_by_its_own_name_only():
    tree = {"a": {"k": 2.0, "w": jnp.ones(())}}
    assert (names(tree, "a"), names(tree, "**.k")) == (["a.w"], ["a.k"])


def test_a_dict_is_read_as_rules_even_if_it_has_the_keys_of_the_tree():
    tree = {"*": jnp.ones(()), "b": jnp.ones(())}
    assert names(tree, {"b": False, "*": True}) == ["*", "b"]
    assert jarp.ravel(tree)[1].broadcast({"b": 1, "*": 2}).tolist() == [2, 2]


def test_trees_of_bools_and_rules_nest_in_each_other():
    one = jnp.ones(())
    tree = [{0: MESH, 1: [one, one]}, (one, {"a": one, "b": one})]
    only_k = jax.tree.map(lambda x: x.ndim == 1, MESH)
    select = [{0: only_k, 1: [False, True]}, (False, {"b": True})]
    assert list(jarp.ravel(tree, select=select)[1].slices) == [
        "0.0.k",
        "0.1.1",
        "1.1.b",
    ]
    assert names(MESH, {"k": [False, True]}) == ["k[1]"]
    with pytest.raises(ValueError, match=r"at <root> it has a list.*a tuple"):
        names((jnp.ones(2), jnp.ones(2)), [True, False])
    with pytest.raises(
        ValueError, match=r"at 1 it has a tuple with the children \['0'\]"
    ):
        names(tree, [True, (True,)])


def test_an_entry_mask_describes_the_shorter_vector():
    flat, structure = jarp.ravel(MESH, select={"x": FREE, "k": True})
    assert (flat.tolist(), structure.size) == ([2, 3, 4, 5, 7, 8], 6)
    assert structure.names == "x[1,0] x[1,1] x[2,0] x[2,1] k[0] k[1]".split()  # noqa: SIM905
    assert dict(structure.slices) == {"x": slice(0, 4), "k": slice(4, 6)}
    assert structure.broadcast({"x": [1, 2]}, default=0).tolist() == [1, 2, 1, 2, 0, 0]
    assert "part of (3, 2)" in repr(structure)
    loaded = pickle.loads(pickle.dumps(structure))
    assert (
        loaded == structure != jarp.ravel(MESH, select={"x": FREE[::-1], "k": True})[1]
    )
    assert_same(loaded.unravel(-flat), structure.unravel(-flat))


@given(
    arrays(bool, (3, 2)), st.sampled_from([(), (2,), (1, 0)]), st.sampled_from([1, 1j])
)
def test_entry_masks_agree_with_numpy_indexing(mask, batch, unit):
    assume(mask.any())
    x = np.where(mask, X * unit, np.nan).astype("f4" if unit == 1 else "c8")
    flat, structure = jarp.ravel({"x": x}, select={"x": mask}, split_complex=True)
    np.testing.assert_array_equal(flat, x[mask].view("f4"))
    vectors = jnp.broadcast_to(-flat, (*batch, flat.size))
    tree = structure.unravel(vectors)
    expected = np.broadcast_to(np.where(mask, -x, x), (*batch, 3, 2))
    np.testing.assert_array_equal(tree["x"], expected)
    assert_same(structure.ravel(tree), vectors)


def test_entry_masks_under_jit_and_grad():
    flat, structure = jarp.ravel(MESH, select={"x": FREE})

    @counted
    def energy(flat, structure):
        return (structure.unravel(flat).x ** 2).sum()

    gradient = jax.jit(jax.grad(energy))
    for _ in range(2):
        assert_same(gradient(flat, jarp.ravel(MESH, select={"x": FREE})[1]), 2 * flat)
    assert len(energy.calls) == 1
    grads = jarp.filter_grad(lambda mesh: (mesh.x**2).sum())(MESH)
    for _ in range(3):
        assert_same(structure.ravel(grads), 2 * flat)
    assert_same(jax.jit(lambda m: jarp.ravel(m, select={"x": FREE})[0])(MESH), flat)


def test_an_entry_mask_costs_no_python_work_per_entry():
    def python_calls(size):
        tree, mask, calls = {"x": jnp.ones(size)}, np.arange(size) % 2 == 0, []

        def use():
            flat, s = jarp.ravel(tree, select={"x": mask}, bounds={"x": (0, None)})
            s.ravel(s.unravel(s.constrain(flat))), s.broadcast(1.0), repr(s)
            pickle.loads(pickle.dumps(s))

        use()
        sys.setprofile(lambda *_: calls.append(None))
        try:
            use()
        finally:
            sys.setprofile(None)
        return len(calls)

    assert python_calls(1_000_000) < 1.2 * python_calls(10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: names(models.layer(), ["bias", "gain"]), "names gain.*an array"),
        (lambda: names(MESH, "xx"), "'xx' matches nothing.*'x'"),
        (lambda: names(MESH, {"x": np.ones(3, bool)}), r"for x, which does not broad"),
        (lambda: names(MESH, {"x": np.array([0, 1])}), "bool arrays.* for x"),
        (lambda: jax.jit(lambda m: names(MESH, {"x": m}))(FREE), "traced mask for x"),
        (lambda: jarp.ravel(MESH)[1].broadcast({"x": 0}), r"\['k'\].*default="),
        (lambda: jarp.ravel(MESH)[1].broadcast({"y": 0}, default=0), "matches nothing"),
    ],
)
def test_bad_selections(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_broadcast_by_pattern():
    structure = jarp.ravel([models.Decay(), models.Decay()])[1]
    vector = structure.broadcast({"*.amplitude": 1, "1": 2}, default=-np.inf)
    assert vector.tolist() == [1, -np.inf, 2, 2]


class Frozen(eqx.Module):
    encoder: object = jarp.field(trainable=False)
    w: jax.Array = jarp.array(default=1.0)


FROZEN = {"m": Frozen(models.Decay())}


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("**", "w"),
        ("m", "w"),
        ("m.*", "w"),
        ("**.encoder", "encoder.amplitude encoder.fraction"),
        ("m.encoder.*", "encoder.amplitude encoder.fraction"),
        ("**.encoder.offset", "encoder.offset"),
    ],
)
def test_a_fixed_field_is_reached_only_by_its_exact_name(pattern, paths):
    expected = [f"m.{path}" for path in paths.split()]
    assert names(FROZEN, pattern) == expected
    mask = jarp.tree.find(jarp.tree.mask(FROZEN, pattern), "**")
    assert [path for path, value in mask.items() if value is True] == expected


@pytest.mark.parametrize("rule", ["m.enc*", "**.amplitude", models.Decay])
def test_a_rule_that_reaches_only_fixed_fields_is_refused(rule):
    for choose in (names, jarp.tree.mask):
        with pytest.raises(ValueError, match="A fixed field needs its exact name"):
            choose(FROZEN, rule)


def test_a_predicate_or_a_parent_skips_a_fixed_field_and_its_own_true_reaches_it():
    for select in (eqx.is_array, eqx.is_inexact_array, True, {"m": True}):
        assert names(FROZEN, select) == ["m.w"]
    assert len(names(FROZEN, jax.tree.map(eqx.is_array, FROZEN))) == 4
    at_encoder = jax.tree.map(lambda _: True, {"m": Frozen(0)})
    assert names(FROZEN, at_encoder) == [
        "m.encoder.amplitude",
        "m.encoder.fraction",
        "m.w",
    ]
    assert names(FROZEN, {"**.encoder": True, "**.f*": np.False_}) == [
        "m.encoder.amplitude"
    ]


@pytest.mark.parametrize(
    "select",
    [
        eqx.is_inexact_array_like,
        lambda x: eqx.is_array(x) and eqx.is_inexact_array_like(x) and x.ndim < 2,
    ],
)
def test_a_predicate_means_the_same_under_jit(select):
    tree = {
        "a": jnp.ones(2, jnp.bfloat16),
        "b": jnp.ones((1, 1)),
        "n": jnp.arange(2),
        "k": 2.0,
    }
    flat = jarp.filter_jit(lambda tree: jarp.ravel(tree, select=select)[0])(tree)
    assert_same(flat, jarp.ravel(tree, select=select)[0])


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"exclude": "x"}, "k[0] k[1] k[2]"),
        ({"exclude": ["x[0]", "k[1]", "k[-1]"]}, "x[1,0] x[1,1] k[0]"),
        ({"select": ["k[0]", "k[2]", "*x[1, 0]"]}, "x[1,0] k[0] k[2]"),
        ({"select": {"k": True, "k[1]": False}}, "k[0] k[2]"),
        ({"select": {"k[1]": False, "k": True}}, "k[0] k[1] k[2]"),
        ({"select": {"k"}, "exclude": {"k": np.arange(3) > 0}}, "k[0]"),
        ({"select": ["k[0]", "x[0,0]"], "exclude": "k[0]"}, "x[0,0]"),
        ({"exclude": lambda leaf: leaf.ndim == 2}, "k[0] k[1] k[2]"),
    ],
)
def test_exclude_and_entry_names(options, names):
    mesh = models.Mesh([[1, 2], [3, 4]], [5, 6, 7])
    flat, structure = jarp.ravel(mesh, **options)
    assert structure.names == names.split()
    assert flat.tolist() == [eval(name, vars(mesh).copy()) for name in names.split()]
    assert_same(structure.unravel(flat), mesh)


@st.composite
def entries(draw):
    """The text of an index for an array of the shape (4, 3, 2)."""
    ends = st.sampled_from(["", "0", "1", "2", "-1", "9"])
    steps = st.sampled_from(["", ":", ":2", ":-1"])
    slices = st.builds("{}:{}{}".format, ends, ends, steps)
    indices = st.lists(st.sampled_from(["0", "-2"]) | slices, min_size=1, max_size=3)
    return f"[{draw(st.sampled_from([',', ', '])).join(draw(indices))}]"


@given(st.dictionaries(entries(), st.booleans(), min_size=1, max_size=3))
def test_slices_choose_what_numpy_chooses(rules):
    x, expected = np.arange(24, dtype="f4").reshape(4, 3, 2), np.ones((4, 3, 2), bool)
    tree = {"x": jnp.asarray(x), "y": np.float32(-1)}
    select = {"**": True} | {f"x{text}": wanted for text, wanted in rules.items()}
    indices = [eval(f"np.s_{text}") for text in rules]
    if not all(x[index].size for index in indices):
        with pytest.raises(ValueError, match=r"the shape of x is \(4, 3, 2\)"):
            jarp.parameters(tree, select=select)
        return
    for index, wanted in zip(indices, rules.values(), strict=True):
        expected[index] = wanted
    params, build = jarp.parameters(tree, select=select)
    assert np.ravel(params.get("x", [])).tolist() == x[expected].tolist()
    negated = build(jax.tree.map(np.negative, params))["x"]
    np.testing.assert_array_equal(negated, np.where(expected, -x, x))
    _, by_mask = jarp.parameters(tree, select={"x": expected, "y": True})
    assert jax.tree.structure(build) == jax.tree.structure(by_mask)


class Stacked(eqx.Module):
    linear: eqx.nn.Linear
    drop: eqx.nn.Dropout
    table: jax.Array = jarp.array(trainable=False)


STACK = {
    "blocks": eqx.filter_vmap(
        lambda key: Stacked(eqx.nn.Linear(1, 1, key=key), eqx.nn.Dropout(), 0.0)
    )(jax.random.split(jax.random.key(0), 3)),
    "head": jnp.ones(1),
}
LAST = "blocks.linear.weight[2,0,0] blocks.linear.bias[2,0]"


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"exclude": "blocks.**[:2]"}, f"{LAST} head[0]"),
        ({"select": "blocks.**[-1]"}, LAST),
        ({"select": {eqx.nn.Linear: "**[2:]"}}, LAST),
        ({"select": {"blocks": True, "blocks.**[:-1]": False}}, LAST),
        ({"select": "blocks.table.**[1:]"}, "blocks.table[1] blocks.table[2]"),
        ({"select": "**.bias[::2]", "exclude": "**[0]"}, LAST.split()[1]),
        ({"select": {"**.bias[1:]": np.array([[False], [True]])}}, LAST.split()[1]),
    ],
)
def test_entries_of_every_array_below_a_node(options, names):
    flat, structure = jarp.ravel(STACK, **options)
    assert structure.names == names.split()
    params, build = jarp.parameters(STACK, **options)
    assert sorted(jarp.ravel(params)[0].tolist()) == sorted(flat.tolist())
    assert_same(build(params), STACK)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("blocks[:2]", r"blocks is a Stacked.*blocks\.\*\*\[:2\]"),
        ("blocks.**[3:]", r"weight\[3:\], but the shape of .* is \(3, 1, 1\)"),
        ("**[:, 0]", r"head\[:, 0\], but the shape of head is \(1,\)"),
        ("head[::0]", r"matches nothing.*x\[1:3, 0\]"),
        ("blocks.drop.**[0]", "reaches no array"),
    ],
)
def test_bad_slices(rule, message):
    with pytest.raises(ValueError, match=message):
        jarp.parameters(STACK, select=rule)


def test_an_entry_name_reaches_a_fixed_field_and_yields_to_a_key():
    class Rod(jarp.Module):
        k: jax.Array = jarp.array(trainable=False)

    assert jarp.ravel(Rod([1.0, 2.0]), select="k[1]")[0].tolist() == [2]
    tree = {"k": jnp.zeros(2), "k[1]": jnp.ones(())}
    assert jarp.ravel(tree, select="k[1]")[0].tolist() == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": "k.0[2]"}, r"k\.0\[2\], but the shape of k\.0 is \(2,\)"),
        ({"exclude": "k.0[0,0]"}, r"exclude=\) names k\.0\[0,0\]"),
        ({"select": "k[0]"}, r"k\[0\], but k is a list"),
        ({"exclude": "q"}, r"ravel\(exclude=\): the pattern 'q' matches nothing"),
    ],
)
def test_bad_exclusions_and_entry_names(options, message):
    with pytest.raises(ValueError, match=message):
        jarp.ravel({"k": [jnp.ones(2)]}, **options)


MLP = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
PAIR = {"w": jnp.ones(2), "b": jnp.ones(2), "n": jnp.arange(2), "rate": 0.5}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jarp.ravel(PAIR, select={"w": False}), "empty.*use exclude="),
        (lambda: jarp.ravel({"w": PAIR["w"]}, select={"w": False}), "use exclude="),
        (lambda: jarp.ravel(MLP, select="activation"), "reaches no array"),
        (lambda: jarp.ravel(eqx.filter_eval_shape(lambda: MLP)), "ShapeDtypeStruct"),
        (lambda: jarp.ravel([MLP, jax.eval_shape(lambda: 1.0)]), "ShapeDtypeStruct"),
        (lambda: jarp.ravel(PAIR, select=["w", "r*"]), r"'r\*' reaches no array"),
        (lambda: jarp.parameters(PAIR, select=["w", "n"]), "'n' reaches no array"),
        (lambda: jarp.tree.mask(MLP, "activation"), "'activation' reaches no array"),
        (lambda: jarp.tree.mask(models.Decay(), "off*"), "needs its exact name"),
        (lambda: jarp.tree.label(PAIR, {"rate": 1}), "'rate' reaches no array"),
    ],
)
def test_a_choice_that_chooses_nothing_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_empty_choice_can_be_meant():
    assert jarp.ravel(PAIR, select=False)[1].size == jarp.ravel(["a"])[1].size == 0
    assert jarp.tree.mask(["a"]) == [False]
    abstract = eqx.filter_eval_shape(lambda: MLP)
    assert eqx.filter_eval_shape(jarp.ravel, abstract)[0].shape == (12,)
