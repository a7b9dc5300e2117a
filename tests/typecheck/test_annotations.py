from __future__ import annotations

import multiprocessing
import re
from typing import TYPE_CHECKING, Annotated, Optional, Self

import jax
import jax.numpy as jnp
import pytest
from jaxtyping import Array, Float, TypeCheckError

import jarp_eqx as jarp

if TYPE_CHECKING:
    from decimal import Decimal

    import torch
    from typing_extensions import Doc


def test_a_malformed_shape_is_jaxtypings_error_every_time():
    @jarp.typed
    def f(x: Float[Array, "n,3"]): ...  # noqa: F821

    class Cloud(jarp.Module):
        points: tuple[Decimal, Float[Array, "n,3"]]  # noqa: F821

    for call, subject in [(f, "f() argument x"), (Cloud, "Cloud.points")] * 2:
        with pytest.raises(ValueError, match="spaces, not commas") as error:
            call(jnp.ones((2, 3)))
        assert subject in error.value.__notes__[0]


def test_an_unknown_name_leaves_the_rest_of_its_annotation_checked():
    @jarp.typed
    def f(x: tuple[Decimal, int] | None): ...

    f(("anything", 1))
    with pytest.raises(TypeCheckError, match=r"x\.1: expected int"):
        f(("anything", "b"))


def test_what_only_a_type_checker_can_read_is_skipped():
    @jarp.typed
    def f(
        a: torch.Tensor,
        b: jax.no_such_module.Thing,
        c: multiprocessing.Queue[int],
        d: Annotated[Decimal, Doc("a price")],
        e: int,
    ):
        return e

    assert f("a", "b", "c", "d", 1) == 1
    with pytest.raises(TypeCheckError, match="argument e"):
        f("a", "b", "c", "d", "e")


@pytest.mark.parametrize("hint", [Optional[Self], list[Self] | None])  # noqa: UP045
def test_self_inside_an_evaluated_annotation(hint):
    node = type(jarp.Module)("Node", (jarp.Module,), {"__annotations__": {"to": hint}})
    wrap = (lambda x: [x]) if "list" in str(hint) else (lambda x: x)
    node(wrap(node(None)))
    with pytest.raises(TypeCheckError, match=re.escape("Node.to")):
        node(wrap(1))
