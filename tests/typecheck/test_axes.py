import traceback
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import models
import pytest
from jaxtyping import AnnotationError, Array, Float, PyTree, TypeCheckError

import jarp_eqx as jarp


def message(hint, value):
    """All that the user reads of the error, notes included."""

    def f(x): ...

    f.__annotations__ = {"x": hint}
    with pytest.raises(TypeCheckError) as error:
        jarp.typed(f)(value)
    return "".join(traceback.format_exception_only(error.value))


def define(module="notebook"):
    names = {"jarp": jarp, "__name__": module}
    exec("class A(jarp.Module): pass", names)
    return names["A"]


@pytest.mark.parametrize(
    ("hint", "wrap"),
    [
        (lambda a: a, lambda a: a),
        (lambda a: a | None, lambda a: a),
        (lambda a: Sequence[a], lambda a: [a]),
        (lambda a: jarp.Batch[a, "b"], lambda a: a),
    ],
)
def test_a_class_that_was_defined_again(hint, wrap):
    old, new = define(), define()
    assert "A was defined again" in message(hint(new), wrap(old()))
    assert "defined again" not in message(hint(new), wrap(1))


def test_a_class_of_the_same_name_from_elsewhere():
    assert "that is two.A, not one.A" in message(define("one"), define("two")())


def test_a_wrong_dtype_is_named_alone():
    text = message(Float[Array, ""], jnp.array(1))
    assert "this array has dtype int32." in text
    assert "bfloat16" not in text


def test_no_internal_name_is_shown():
    layer = models.layer()
    texts = [
        message(int, layer),
        message(int, jarp.tree.partition(layer)),
        message(int, jarp.ravel(layer)),
        message(tuple[PyTree[Any, " T"], int], (layer, "a")),
    ]
    assert "x.1: expected int" in texts[-1]
    for name in ("Hole", "Missing", "Box"):
        assert [text for text in texts if name in text] == []


def test_a_typo_in_an_axis_expression_is_an_error():
    class Grid(jarp.Module):
        edges: Float[Array, " nn+1"]
        cells: Float[Array, " n"]

    @jarp.typed
    def pad(x: Float[Array, " n"]) -> Float[Array, " nn+1"]:
        return x

    with pytest.raises(AnnotationError, match=r"Grid\.edges.* the name 'nn'"):
        Grid(jnp.ones(3), jnp.ones(2))
    with pytest.raises(AnnotationError, match=r"return value.* the name 'nn'"):
        pad(jnp.ones(2))


def test_a_name_that_only_a_missing_array_would_bind_is_no_typo():
    class Grid(jarp.Module):
        edges: Float[Array, " n+1"]
        cells: Float[Array, " n"] | None = None

    assert Grid(jnp.ones(3)).cells is None
    with pytest.raises(TypeCheckError, match=r"Grid\.edges"):
        Grid(jnp.ones(3), jnp.ones(3))
