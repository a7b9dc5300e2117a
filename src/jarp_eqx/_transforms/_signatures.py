"""The names of a user's function and of its arguments."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import equinox as eqx

from jarp_eqx._paths._parts import Part, never, parts

_F = TypeVar("_F", bound=Callable[..., Any])

Call = tuple[Callable[..., Any], tuple[object, ...], dict[str, object]]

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


def shown_path(listed: Sequence[Part], part: Part) -> str:
    """The path of a part, but no further than a `repr=False` field that holds it."""
    while part.is_hidden and listed[part.parent].is_hidden:
        part = listed[part.parent]
    return part.path


def call_leaves(call: Call) -> Iterator[tuple[str, Part]]:
    """The leaves of a call in JAX's order, each with a path like `model.bias`."""
    fn, args, kwargs = call
    names = ["self", *positional_names(fn, len(args)), *sorted(kwargs)]
    values = [fn, *args, *map(kwargs.get, sorted(kwargs))]
    for name, value in zip(names, values, strict=True):
        listed = parts(value, name, opens=never)
        for part in listed:
            if part.is_leaf:
                # JAX needs a name of its own for each array.
                path = part.path if part.is_array else shown_path(listed, part)
                # A bound method holds its module, which the code calls `self`.
                yield path.replace(".__self__", ""), part
