"""Errors raised while tracing: they name the user's code, and leave nothing behind."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Jaxpr
from jaxtyping import Array

from jarp_eqx._frames import is_library
from jarp_eqx._transforms._signature import name_of, named, underlying
from jarp_eqx.tree._metadata import Box

_T = TypeVar("_T")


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

    JAX words its errors from the innermost function that it traces.
    """
    code = underlying(fn)
    posing: Any = lambda *args: run(*args)  # noqa: E731
    posing.__wrapped__ = code.__call__ if isinstance(code, type) else code
    posing.__signature__ = inspect.Signature(
        list(map(_PathParameter, names)), __validate_parameters__=False
    )
    return named(posing, name_of(fn))


def call_with_callbacks(
    call: Callable[..., _T], callbacks: Sequence[Callable[..., object]]
) -> _T:
    """Run `call(*callbacks)`, and raise a callback's error after its trace has ended.

    JAX never frees a trace that ends in an exception, nor the arrays that it captured,
    and falling back makes such traces routine. `call` may refuse what a callback
    returns in place of raising.
    """
    errors: list[Exception] = []

    def finishing(callback: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(callback)
        def run(*args: object) -> object:
            try:
                if not errors:
                    return callback(*args)
            except Exception as error:
                errors.append(error)
            return Box(object())

        return run

    try:
        result = call(*map(finishing, callbacks))
        if not errors:
            return result
    except Exception:
        if not errors:
            raise
    raise errors.pop()


def trace_apart(
    fn: Callable[..., tuple[list[Array], _T]], arrays: Sequence[object]
) -> tuple[Jaxpr, _T]:
    """Trace `fn`, which gives arrays and a leafless rest, to a jaxpr and the rest."""
    closed, (_, rest) = call_with_callbacks(
        lambda fn: jax.make_jaxpr(fn, return_shape=True)(*arrays), [fn]
    )
    return closed, rest


def hide_our_frames(error: BaseException) -> None:
    """Drop the libraries' frames that lead to the user's code, as JAX drops its own."""
    if jax.config.jax_traceback_filtering == "off":  # pyright: ignore[reportAttributeAccessIssue]
        return
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    shown, reached_user = None, False
    for entry in reversed(entries):
        reached_user |= not is_library(entry.tb_frame)
        if not (reached_user and is_library(entry.tb_frame)):
            shown = types.TracebackType(
                shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno
            )
    error.__traceback__ = shown
