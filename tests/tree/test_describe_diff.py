import functools
import html.parser

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import counted

import jarp_eqx as jarp
from jarp_eqx.tree import describe, diff


def test_a_row_for_each_leaf_and_static_field():
    table = describe({"net": models.layer(), "step": 3})
    assert str(table) == repr(table)
    assert str(table).splitlines() == [
        "path            role      value            bytes",
        "net.weight      data      float32[2,3]        24",
        "net.bias        data      float32[2]           8",
        "net.name        metadata  'layer'",
        "net.activation  metadata  <function relu>",
        "net.gain        metadata  1.0",
        "step            metadata  3",
        "total: 2 data (8 elements, 32 bytes), 4 metadata",
    ]


def test_equinox_static_fields_are_rows():
    text = str(describe(eqx.nn.Linear(2, 3, key=jax.random.key(0))))
    assert ["in_features", "metadata", "2"] in map(str.split, text.splitlines())


def test_no_array_is_read():
    texts = []
    jax.jit(lambda x: texts.append(str(describe([x]))))(jnp.ones(2))
    deleted = jnp.ones(2)
    deleted.delete()
    texts += [str(describe([x])) for x in (deleted, jax.ShapeDtypeStruct((2,), "f4"))]
    assert len(set(texts)) == 1
    assert "float32[2]" in str(describe(functools.partial(jnp.add, deleted)))
    assert "key<fry>[]" in str(describe(jax.random.key(0)))


def test_a_long_table_is_cut_but_counted():
    tree = [np.zeros(1, "f4")] * 100_000
    lines = str(describe(tree)).splitlines()
    assert lines[-2:] == [
        "... and 99,950 more rows",
        "total: 100,000 data (100,000 elements, 400,000 bytes), 0 metadata",
    ]


class Tags(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text.append(data)


@pytest.mark.parametrize("show", [describe, lambda tree: jarp.ravel(tree)[1]])
def test_html_keeps_text_as_text(show):
    key = "<script>&amp;</script>"
    page = Tags(show({key: jnp.ones(1), "v": "<img src=x>"})._repr_html_())
    assert page.tags == {"table", "thead", "tbody", "tfoot", "tr", "th", "td"}
    assert key in page.text


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (jnp.ones(2), np.zeros(2), []),
        (jnp.ones(2), jnp.ones(3), ["x: shape differs, (2,) vs (3,)"]),
        (jnp.ones(2), jnp.ones(2, int), ["x: dtype differs, float32 vs int32"]),
        (jnp.ones(()), jnp.asarray(1.0), ["x: weak type differs, False vs True"]),
        (0.0, -0.0, ["x: metadata differs, 0.0 vs -0.0"]),
        (float("nan"), float("nan"), []),
        (
            models.Plain(meta={"a": 1, "b": (0,) * 9 + (1,)}),
            models.Plain(meta={"a": 1, "b": (0,) * 9 + (2,)}),
            ["x.meta.b.9: metadata differs, 1 vs 2"],
        ),
        ([1], (1,), ["x: structure differs, [1] vs (1,)"]),
        (None, jnp.ones(1), ["x: structure differs, None vs float32[1]"]),
        (models.Config(1), models.Config(2), ["x.steps: metadata differs, 1 vs 2"]),
        (
            {"a": 1, "b": 1},
            {"a": 2},
            [
                "x: structure differs, "
                "dict with keys ['a', 'b'] vs dict with keys ['a']",
                "x.a: metadata differs, 1 vs 2",
            ],
        ),
    ],
)
def test_diff(a, b, expected):
    assert diff({"x": a}, {"x": b}) == expected


@pytest.mark.parametrize(
    "make", [lambda: lambda x: x, lambda: functools.partial(max, 1)]
)
def test_functions_that_look_alike(make):
    (line,) = diff([make()], [make()])
    assert "look alike but are different objects" in line


def test_different_functions_do_not_look_alike():
    assert diff(jnp.sin, jnp.cos) == [
        "<root>: metadata differs, <function sin> vs <function cos>"
    ]


LEAVES = [1, 1.0, "a", None, jnp.ones(1), jnp.zeros(1), jnp.ones(2), np.ones(1, "i4")]
trees = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.lists(inner, max_size=1)
        | st.dictionaries(st.sampled_from([0, False]), inner, max_size=1)
        | st.builds(models.Plain, either=inner)
    ),
    max_leaves=2,
)


@given(trees, trees)
def test_diff_is_empty_exactly_when_jit_does_not_retrace(a, b):
    body = counted(lambda tree: 0)
    f = jarp.filter_jit(body)
    f(a), f(b)
    assert (diff(a, b) == []) == (len(body.calls) == 1)


def test_diff_says_that_a_class_was_defined_again():
    def define():
        class A(jarp.Module):
            x: int = jarp.static()

        return A

    for a, b in [(define()(1), define()(2)), (define(), define())]:
        (line,) = jarp.tree.diff([a], [b])
        assert "the class A was defined again" in line
