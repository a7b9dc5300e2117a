import functools
import html.parser
import pickle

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
    assert "99,950 more rows" in lines[-2]
    assert lines[-1].startswith("total: 100,000 data (100,000 elements, 400,000 bytes)")


def test_metadata_is_left_out_before_any_array():
    def paths(table):
        return [line.split()[0] for line in str(table).splitlines()[1:]]

    mlp = eqx.nn.MLP(1, 1, 1, 19, key=jax.random.key(0))
    arrays, table = list(jarp.tree.find(mlp, eqx.is_array)), describe(mlp)
    assert [path for path in paths(table) if path in arrays] == arrays
    assert (len(arrays), len(paths(table))) == (40, 52)
    assert "max_rows=None" in str(table)
    assert paths(describe(mlp, max_rows=3)) == [*arrays[:3], "...", "total:"]
    assert paths(describe(mlp, max_rows=None)) == [*table.to_dict()["path"], "total:"]
    with pytest.raises(ValueError, match="max_rows"):
        describe(mlp, max_rows=-1)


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


def test_to_dict_has_every_row_and_rounds_nothing():
    third = np.float32(1 / 3)
    tree = {"x": jnp.asarray(third), "w": jnp.ones(500), "k": 1 / 7, "s": ["a"] * 60}
    columns = describe(tree).to_dict()
    assert {name: column[:4] for name, column in columns.items()} == {
        "path": ["x", "w", "k", "s.0"],
        "role": ["data", "data", "metadata", "metadata"],
        "value": [third, "float32[500]", 1 / 7, "'a'"],
        "bytes": [4, 2000, None, None],
    }
    assert columns["path"][-1] == "s.59"
    assert pickle.loads(pickle.dumps(describe(tree))) == describe(tree) != describe([1])


def test_to_dict_of_a_table_by_entry():
    flat, structure = jarp.ravel({"w": jnp.arange(1200.0)})
    errors = np.full(1200, 1 / 3)
    table = structure.table(value=flat, stderr=errors)
    errors[:] = 0
    last = {name: column[-1] for name, column in table.to_dict().items()}
    assert last == {"name": "w[1199]", "value": 1199, "stderr": 1 / 3}
    with pytest.raises(ValueError, match="Two columns are called 'name'"):
        structure.table(name=flat).to_dict()


class TestInANotebook:
    def test_a_module_shows_its_values_and_marks(self):
        page = models.Decay(2, 0.25, 3)._repr_html_()
        for text in ("Decay", "= 2 in [0, inf]", "= 0.25 in [0, 1]", "data, fixed"):
            assert text in page
        assert repr(models.Decay()).startswith("Decay(amplitude=f32[], ")

    def test_a_large_model_stays_short_and_text_stays_text(self):
        class Many(jarp.Module):
            parts: dict

        Many.__name__ = "<img>"
        page = Many({f"<img {i}>": "<img>" for i in range(5000)})._repr_html_()
        assert (page.count("<tr>"), "<img" in page) == (52, False)

    @pytest.mark.parametrize("name", ["__repr__", "_repr_latex_", "_repr_html_"])
    def test_a_display_of_the_users_wins(self, name):
        own = {name: lambda self: "own"}
        classes = [type(jarp.Module)("A", (jarp.Module,), own)]
        classes += [jarp.define(type("A", (), own))]
        if name != "__repr__":
            classes += [type(jarp.Module)("A", (jarp.Module, type("B", (), own)), {})]
        for cls in classes:
            assert cls()._repr_html_() == ("own" if name == "_repr_html_" else None)
