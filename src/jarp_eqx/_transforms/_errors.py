"""Name the user's function and its arguments, in JAX's errors and in ours."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.extend.core import Jaxpr
from jaxtyping import Array

from jarp_eqx._core._metadata import Box
from jarp_eqx._core._paths import leaf_parts, never, parts

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")


_POSITIONAL = (
    inspect.Parameter.POSITIONAL_ONLY,
    inspect.Parameter.POSITIONAL_OR_KEYWORD,
)


def underlying(fn: Any) -> Any:
    """The function or class whose code runs, beneath any binding of arguments."""
    if isinstance(fn, functools.partial | eqx.Partial):
        return underlying(fn.func)
    if isinstance(fn, types.MethodType | eqx.Module) and hasattr(fn, "__func__"):
        return underlying(fn.__func__)  # pyright: ignore[reportAttributeAccessIssue]
    if isinstance(fn, eqx.Module) and hasattr(fn, "__wrapped__"):
        return underlying(fn.__wrapped__)  # pyright: ignore[reportAttributeAccessIssue]
    return fn if hasattr(fn, "__name__") else type(fn)


def name_of(fn: Callable[..., Any]) -> str:
    return underlying(fn).__name__


def named(fn: _F, name: str) -> _F:
    """Set the name that JAX shows in programs, profiles and errors."""
    fn.__name__ = fn.__qualname__ = name
    return fn


def signature_parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        # A decorator may take other arguments than the function that it wraps.
        follow = not isinstance(fn, types.FunctionType) or _only_forwards(fn)
        return list(inspect.signature(fn, follow_wrapped=follow).parameters.values())
    except (TypeError, ValueError):  # some built-ins have no signature
        return []


def _only_forwards(fn: types.FunctionType) -> bool:
    return fn.__code__.co_argcount == 0


def keyword_slots(fn: Callable[..., Any]) -> tuple[str | None, ...]:
    """For each position, the keyword that can be written instead."""
    return tuple(
        p.name if p.kind is p.POSITIONAL_OR_KEYWORD else None
        for p in signature_parameters(fn)
        if p.kind in _POSITIONAL
    )


def by_position(
    slots: tuple[str | None, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Move out of `kwargs` what can be passed by position, so spellings agree."""
    for name in slots[len(args) :]:
        if name not in kwargs:
            break
        args = (*args, kwargs.pop(name))
    return args


def positional_names(fn: Callable[..., Any], count: int) -> list[str]:
    names = [p.name for p in signature_parameters(fn) if p.kind in _POSITIONAL][:count]
    return names + [f"arg{index}" for index in range(len(names), count)]


def by_name(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of a call under their parameters' names."""
    return dict(zip(positional_names(fn, len(args)), args, strict=True)) | kwargs


def leaves_by_path(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[str, object]]:
    """The leaves of a call in JAX's order, each with a path like `model.bias`."""
    names = ["self", *positional_names(fn, len(args)), *sorted(kwargs)]
    values = [fn, *args, *map(kwargs.get, sorted(kwargs))]
    # A bound method of a module holds that module, which its code calls `self`.
    return [
        (part.path.replace(".__self__", ""), part.value)
        for name, value in zip(names, values, strict=True)
        for part in leaf_parts(parts(value, name, opens=never))
    ]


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
