"""The axis names that several values share."""

import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jaxtyping

from jarp_eqx._typecheck._mismatch import Check, Mismatch


def _first_mismatch(
    items: Iterable[tuple[str, Any, Check]],
) -> tuple[str, Mismatch] | None:
    """Check named values in the current jaxtyping scope, which shares their axes."""
    waiting = []
    for name, value, check in items:
        try:
            if mismatch := check(value):
                return name, mismatch
        except jaxtyping.AnnotationError:  # "n+1" stands before the "n" that binds it
            waiting.append((name, value, check))
    for name, value, check in waiting:
        with contextlib.suppress(jaxtyping.AnnotationError):
            if mismatch := check(value):
                return name, mismatch
    return None


@functools.cache
def _scope_with(names: tuple[str, ...]) -> Callable[..., Any]:
    def run(_items: Any, /, **_: Any) -> Any:
        return _first_mismatch(_items)

    parameters = [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names]
    first = inspect.Parameter("_items", inspect.Parameter.POSITIONAL_ONLY)
    run.__signature__ = inspect.Signature([first, *parameters])  # pyright: ignore[reportFunctionMemberAccess]
    return jaxtyping.jaxtyped(typechecker=None)(run)


def mismatch_in_own_scope(
    items: Iterable[tuple[str, Any, Check]], variables: Mapping[str, Any]
) -> tuple[str, Mismatch] | None:
    """Check values that share axis names; an axis "{k}" reads `variables["k"]`."""
    if variables:
        return _scope_with(tuple(variables))(items, **variables)
    with typing.cast(Any, jaxtyping.jaxtyped)("context"):
        return _first_mismatch(items)
