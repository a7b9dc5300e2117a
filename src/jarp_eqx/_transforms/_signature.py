"""The names of a callable and of its arguments."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax

from jarp_eqx.tree._walk import child_path, leaf_paths

_F = TypeVar("_F", bound=Callable[..., Any])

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
        (child_path(name, path).replace(".__self__", "").rstrip("."), leaf)
        for name, value in zip(names, values, strict=True)
        for path, leaf in zip(leaf_paths(value), jax.tree.leaves(value), strict=True)
    ]
