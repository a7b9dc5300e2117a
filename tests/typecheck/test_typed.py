from __future__ import annotations

import asyncio
import contextlib
import inspect
import sys
import typing
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

import jax
import jax.numpy as jnp
import jaxtyping
import pytest
from jax.experimental import sparse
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
        (list[int], [*range(500), "x"], r"\.500"),
        (typing.List[int], [0, "x"], r"\.1"),  # noqa: UP006
        (Sequence[Float[Array, " n"]], [jnp.ones(2)] * 50 + [jnp.ones(3)], r"\.50"),
        (dict[str, tuple[int, ...]], {"a": (1,), "b": (1, None)}, r"\.b\.1"),
        (list[int] | None, [1, 2.5], r"\.1"),
        (tuple[int, str], (1, "a", 2), ":"),
        (Literal["a"], "b", ":"),
        (Int[Array, ""], jnp.ones(()), ":"),
        (PyTree[Float[Array, " n"]], (jnp.ones(1), jnp.ones(2)), r"\.1"),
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
    with pytest.raises(TypeCheckError, match=r"terms\.1"):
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


def test_a_generator_leaves_the_aliases_in_its_annotation_alone():
    scalar = Float[Array, ""]

    def count(start):
        yield start

    count.__annotations__ = {"start": scalar, "return": Iterator[scalar]}
    assert list(jarp.typed(count)(jnp.ones(()))) == [1]
    assert not isinstance("text", scalar)
    with pytest.raises(TypeCheckError, match="argument start"):
        jarp.typed(count)("text")


def test_a_comparison_may_return_not_implemented():
    class Metre:
        @jarp.typed
        def __eq__(self, other: object) -> bool:
            return isinstance(other, Metre) or NotImplemented

        @jarp.typed
        def equals(self) -> bool:
            return NotImplemented

    assert Metre() == Metre() != 1
    with pytest.raises(TypeCheckError, match="return value"):
        Metre().equals()


def test_a_coroutine_is_checked_in_its_own_axes_while_others_run():
    @jarp.typed
    async def grow(x: Float[Array, " n"], by: int) -> Float[Array, " n"]:
        await asyncio.sleep(0)
        return jnp.pad(x, (0, by))

    async def together(*calls):
        return await asyncio.gather(*calls, return_exceptions=True)

    assert inspect.iscoroutinefunction(grow)
    calls = [(jnp.ones(2), 0), (jnp.ones(3), 0), (jnp.ones(2), 1), ("x", 0)]
    two, three, grown, text = asyncio.run(together(*(grow(*c) for c in calls)))
    assert (two.shape, three.shape) == ((2,), (3,))
    assert "return value" in str(grown)
    assert "set by argument x" in str(grown)
    assert "argument x: expected" in str(text)
    with jarp.options(typecheck=False):
        assert asyncio.run(grow(jnp.ones(2), 1)).shape == (3,)


@pytest.mark.parametrize("typed_first", [True, False])
def test_context_managers(typed_first):
    def plain(k: int) -> Iterator[int]:
        yield k

    async def waiting(k: int) -> AsyncIterator[int]:
        yield k

    def decorate(manager, fn):
        return manager(jarp.typed(fn)) if typed_first else jarp.typed(manager(fn))

    async def enter(k):
        async with decorate(contextlib.asynccontextmanager, waiting)(k) as value:
            return value

    with decorate(contextlib.contextmanager, plain)(1) as value:
        assert value == asyncio.run(enter(1)) == 1
    with pytest.raises(TypeCheckError, match="argument k"):
        decorate(contextlib.contextmanager, plain)("1")
    with pytest.raises(TypeCheckError, match="argument k"):
        asyncio.run(enter("1"))


def test_a_property():
    class Dial:
        @jarp.typed
        @property
        def level(self) -> int:
            return "high"

    with pytest.raises(TypeCheckError, match="return value"):
        _ = Dial().level


def test_jaxtypings_switch_turns_off_functions_classes_and_replace(monkeypatch):
    class Point(jarp.Module):
        x: Float[Array, "2"] = jarp.array()

    point = Point([0.0, 0.0])
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)
    assert matvec(jnp.ones(2), jnp.ones(2)) == 2
    assert Point([0.0]).x.shape == jarp.replace(point, x=[0.0]).x.shape == (1,)


@pytest.mark.parametrize(
    "decorate",
    [
        lambda fn: jarp.typed(typing.no_type_check(fn)),
        lambda fn: typing.no_type_check(jarp.typed(fn)),
    ],
)
def test_no_type_check_on_a_function(decorate):
    def double(x: int):
        return 2 * x

    assert decorate(double)("a") == "aa"


def test_no_type_check_on_a_class_spares_only_its_own_fields():
    @typing.no_type_check
    class Loose(jarp.Module):
        a: int

    class Strict(Loose):
        b: int

    assert Loose("a").a == Strict("a", 1).a == "a"
    with pytest.raises(TypeCheckError, match=r"Strict\.b"):
        Strict("a", "b")


def test_the_body_shares_the_axes_and_a_default_is_a_variable():
    @jarp.typed
    def fits(x: Float[Array, " n"], y, extra=1) -> bool:
        return isinstance(y, Float[Array, " n+{extra}"])

    assert fits(jnp.ones(2), jnp.ones(3))
    assert not fits(jnp.ones(2), jnp.ones(2))


def test_unpacked_variadic_arguments():
    @jarp.typed
    def row(*cells: *tuple[int, *tuple[str, ...]]):
        return cells

    assert row(1, "a", "b") == (1, "a", "b")
    with pytest.raises(TypeCheckError, match=r"cells\.2: expected str"):
        row(1, "a", 2)


def test_a_call_that_does_not_bind_names_the_function():
    with pytest.raises(TypeError, match=r"matvec\(\) missing .* 'x'"):
        matvec(jnp.ones((1, 1)))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are eager")
def test_deferred_annotations_name_the_class_being_defined():
    source = """
class A(jarp.Module):
    @jarp.typed
    def pick(self, other) -> A:
        return other

@jarp.typed
def charge(price: Unknown, count: int): ...
"""
    names = {"jarp": jarp}
    for _ in range(2):  # the second time, the old `A` is still there
        exec(compile(source, "cell", "exec", dont_inherit=True), names)
        a = names["A"]()
        assert a.pick(a) is a
        with pytest.raises(TypeCheckError, match="return value: expected A"):
            a.pick(1)
    with pytest.raises(TypeCheckError, match="argument count"):
        names["charge"]("any", "one")


@pytest.mark.parametrize("array_type", [sparse.BCOO, typing.Any])
def test_a_pytree_of_sparse_matrices(array_type):
    @jarp.typed
    def f(matrices: PyTree[Float[array_type, "n n"]]):
        return len(matrices)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        two, three = sparse.eye(2), sparse.eye(3)
    assert f([two, two]) == 2
    with pytest.raises(
        TypeCheckError, match=r"matrices\.1: .*set by argument matrices"
    ):
        f([two, three])
