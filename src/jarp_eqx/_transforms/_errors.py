"""Name the user's function and its arguments, in JAX's errors and in ours."""

import functools
import inspect
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax

from jarp_eqx._partition._arrays import PyTreeDef
from jarp_eqx._partition._metadata import Box, has_parts, named_parts
from jarp_eqx._paths._parts import Part, never, parts

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")

Call = tuple[Callable[..., Any], tuple[object, ...], dict[str, object]]

# Makes a jit inside another trace leave no equation of its own.
INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)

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


class TracerInText(TypeError):
    """A result or a checkpoint's key shows a tracer in place of its value."""


# Such as `JitTracer(~float32[])`, or `Traced<int32[3]>` in older versions of JAX.
TRACER_TEXT = re.compile(r"Trace(r[(<]|d<).*\w\[.*\]")


def refuse_tracer_text(metadata: Iterable[object], treedef: PyTreeDef) -> None:
    """Look through the metadata that a traced function made, and its nodes' data."""
    pending = list(metadata)
    treedef.walk(lambda _, data: pending.append(data), id, range(treedef.num_leaves))
    while pending:
        value = pending.pop()
        if isinstance(value, Box):
            pending.append(value.value)
        elif isinstance(value, str):
            if TRACER_TEXT.search(value):
                raise TracerInText(
                    "A traced value was formatted into a string of the result, which "
                    "would show a tracer. Return the value itself and format it "
                    "afterwards, or use jax.debug.print."
                )
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, tuple | list | set | frozenset):
            pending += value
        elif has_parts(type(value)):
            pending += named_parts(value).values()
