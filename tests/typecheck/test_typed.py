from __future__ import annotations

import asyncio
import inspect
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol

import jax
import jax.numpy as jnp
import pytest
from jaxtyping import Array, Float, Int, PyTree, TypeCheckError
from support import counted

import jarp_eqx as jarp

if TYPE_CHECKING:
    from decimal import Decimal


@jarp.typed
def matvec(
    a: Float[Array, "m n"], x: Float[Array, " n"], k: float = 1.0
) -> Float[Array, " m"]:
    return k * a @ x


def test_good_arguments_pass_and_an_int_is_a_float():
    assert matvec(jnp.ones((2, 3)), jnp.ones(3), k=2).tolist() == [6, 6]
    assert list(inspect.signature(matvec).parameters) == ["a", "x", "k"]


def test_error_names_the_argument_and_both_shapes():
    with pytest.raises(
        TypeCheckError, match=r"x: expected Float\[Array, 'n'\].*\(4,\)"
    ):
        matvec(jnp.ones((2, 3)), jnp.ones(4))


def test_result_shares_axes_with_the_arguments():
    @jarp.typed
    def pad(x: Float[Array, " n"], by: int) -> Float[Array, " n+{by}"]:
        return jnp.pad(x, (0, 2))

    assert pad(jnp.ones(1), 2).shape == (3,)
    with pytest.raises(TypeCheckError, match="return value"):
        pad(jnp.ones(1), 1)


def test_checks_can_be_switched_off():
    with jarp.options(typecheck=False):
        assert matvec(jnp.ones(2), jnp.ones(2)) == 2


def test_under_jit_the_checks_run_only_while_tracing():
    checked = counted(matvec)
    f = jarp.filter_jit(checked)
    for _ in range(3):
        f(jnp.ones((2, 3)), jnp.ones(3))
    assert len(checked.calls) == 1
    with pytest.raises(TypeCheckError):
        f(jnp.ones((2, 3)), jnp.ones(2))


class Unchecked(Protocol):
    def method(self): ...


def test_an_annotation_that_cannot_be_resolved_is_skipped_alone():
    @jarp.typed
    def f(a: Decimal, b: int, c: Unchecked, d: typing.Self) -> Decimal:
        return b

    assert f("a", 1, "c", "d") == 1
    with pytest.raises(TypeCheckError, match="argument b"):
        f("a", "b", "c", "d")


@pytest.mark.parametrize(
    ("hint", "value", "path"),
    [
        (list[int], [*range(500), "x"], r"\[500\]"),
        (typing.List[int], [0, "x"], r"\[1\]"),  # noqa: UP006
        (Sequence[Float[Array, " n"]], [jnp.ones(2)] * 50 + [jnp.ones(3)], r"\[50\]"),
        (dict[str, tuple[int, ...]], {"a": (1,), "b": (1, None)}, r"\['b'\]\[1\]"),
        (list[int] | None, [1, 2.5], r"\[1\]"),
        (tuple[int, str], (1, "a", 2), ":"),
        (Literal["a"], "b", ":"),
        (Int[Array, ""], jnp.ones(()), ":"),
        (PyTree[Float[Array, " n"]], (jnp.ones(1), jnp.ones(2)), ":"),
    ],
)
def test_every_item_of_a_container_is_checked(hint, value, path):
    def f(x):
        return x

    f.__annotations__["x"] = hint
    with pytest.raises(TypeCheckError, match=f"argument x{path}"):
        jarp.typed(f)(value)


def test_variadic_arguments_methods_and_coroutines():
    class Tool:
        @jarp.typed
        @classmethod
        def add(cls, *terms: int, **named: str) -> int:
            return sum(terms)

        @jarp.typed
        async def later(self, x: int) -> int:
            return x

    assert Tool.add(1, 2, a="b") == 3
    assert asyncio.run(Tool().later(1)) == 1
    with pytest.raises(TypeCheckError, match=r"terms\[1\]"):
        Tool.add(1, "2")
    with pytest.raises(TypeCheckError, match="argument a"):
        Tool.add(a=1)


def test_typed_works_under_vmap_and_grad():
    batched = jax.vmap(matvec, (None, 0))(jnp.ones((2, 3)), jnp.ones((4, 3)))
    assert batched.shape == (4, 2)
    assert jax.grad(lambda x: matvec(jnp.ones((2, 1)), x).sum())(jnp.ones(1)) == 2


def test_a_class_is_refused():
    with pytest.raises(TypeError, match=r"jarp\.define"):
        jarp.typed(dict)
