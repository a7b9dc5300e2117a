import functools

import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import counted

import jarp_eqx as jarp
from jarp_eqx.tree import diff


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
