import functools
import html.parser

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest

import jarp_eqx as jarp
from jarp_eqx.tree import describe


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
