"""The names of a callable and of its arguments."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import equinox as eqx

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


def name_of(fn: Any) -> str:
    return underlying(fn).__name__


def named(fn: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Set the name that JAX shows in programs, profiles and errors."""
    fn.__name__ = fn.__qualname__ = name
    return fn


def parameters(fn: Any) -> list[inspect.Parameter]:
    try:
        # A decorator may take other arguments than the function that it wraps.
        follow = not isinstance(fn, types.FunctionType) or _only_forwards(fn)
        return list(inspect.signature(fn, follow_wrapped=follow).parameters.values())
    except (TypeError, ValueError):  # some built-ins have no signature
        return []


def _only_forwards(fn: types.FunctionType) -> bool:
    return fn.__code__.co_argcount == 0


def keyword_slots(fn: Any) -> tuple[str | None, ...]:
    """For each position, the keyword that can be written instead."""
    return tuple(
        p.name if p.kind is p.POSITIONAL_OR_KEYWORD else None
        for p in parameters(fn)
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


def by_name(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call under their parameters' names."""
    names = [p.name for p in parameters(fn) if p.kind in _POSITIONAL]
    names += [f"arg{index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | kwargs
