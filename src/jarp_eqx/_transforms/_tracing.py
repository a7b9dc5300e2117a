"""Trace a function so that JAX's errors name the user's function and its arguments."""

import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax

from jarp_eqx._transforms._signatures import name_of, named, underlying

_T = TypeVar("_T")

# Makes a jit inside another trace leave no equation of its own.
INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


class _PathParameter(inspect.Parameter):
    """A parameter whose name need not be an identifier."""

    def __init__(self, path: str) -> None:
        super().__init__("_", inspect.Parameter.POSITIONAL_ONLY)
        self._path = path

    @property
    def name(self) -> str:
        return self._path


def posing_as(
    fn: Callable[..., object], run: Callable[..., _T], names: Iterable[str]
) -> Callable[..., _T]:
    """Give `run` the name and source line of `fn`, and these argument names.

    JAX words its errors from the innermost function that it traces. The result does not
    keep `fn` alive.
    """
    source = underlying(fn)
    source = inspect.unwrap(source.__call__ if isinstance(source, type) else source)
    posing: Any = lambda *args: run(*args)  # noqa: E731
    code, name = getattr(source, "__code__", None), name_of(fn)
    posing.__wrapped__ = types.SimpleNamespace(__code__=code, __name__=name)
    posing.__signature__ = inspect.Signature(
        list(map(_PathParameter, names)), __validate_parameters__=False
    )
    return named(posing, name)


def trace_as(
    fn: Callable[..., object],
    run: Callable[..., _T],
    names: Iterable[str],
    arrays: Sequence[object],
) -> tuple[Callable[..., _T], jax.stages.Traced]:
    """Trace `run(*arrays)` apart from the enclosing trace, posing as the user's `fn`.

    JAX never frees a trace that ends in an exception, nor the arrays that it captured,
    and falling back makes such traces routine. So an error waits until this trace has
    ended, and the enclosing traces have captured nothing yet when it reaches them.

    Returns:
        A function of the same arrays that copies the trace into the enclosing one, and
            the trace itself.
    """
    errors: list[Exception] = []

    def finishing(*tracers: object) -> _T | None:
        try:
            return run(*tracers)
        except Exception as error:
            errors.append(error)
            return None

    inlined: Any = jax.jit(posing_as(fn, finishing, names), inline=INLINE)
    traced = inlined.trace(*arrays)
    if errors:
        raise errors.pop()
    return inlined, traced
