"""The one jaxtyping and beartype set-up, and `typed`."""

import collections.abc
import contextlib
import functools
import inspect
import re
import types
import typing
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import jaxtyping

from jarp_eqx._options import option
from jarp_eqx._text import described, short

_F = TypeVar("_F", bound=Callable[..., Any])


class Mismatch(NamedTuple):
    """The part of a value that does not fit its annotation."""

    hint: Any
    value: Any
    reason: str = ""
    path: str = ""

    def error(self, subject: str) -> jaxtyping.TypeCheckError:
        text = self.hint.__name__ if isinstance(self.hint, type) else str(self.hint)
        expected = re.sub(r"\b(jaxlib\.\w+|jaxtyping|typing)\.", "", text)
        return jaxtyping.TypeCheckError(
            f"{subject}{self.path}: expected {expected}, got {described(self.value)}"
            f"{self.reason and f'; {self.reason}'}. "
            "Pass a value that fits, or correct the annotation."
        )


Check = Callable[[Any], Mismatch | None]

_COLLECTIONS = (
    *(list, tuple, set, frozenset, collections.deque),
    *(collections.abc.Sequence, collections.abc.MutableSequence, collections.abc.Set),
)
_MAPPINGS = (
    *(dict, collections.OrderedDict, collections.defaultdict),
    *(collections.abc.Mapping, collections.abc.MutableMapping),
)


def _accept(value: Any) -> None:
    """The check of an annotation that says nothing, or that cannot be understood."""


def _beartype_check(hint: Any) -> Check:
    # Importing beartype is slow, so it waits for the first check.
    from beartype import BeartypeConf
    from beartype.door import is_bearable
    from beartype.roar import BeartypeException

    conf = BeartypeConf(is_pep484_tower=True)
    try:
        # beartype warns about older spellings of a hint when it first sees them.
        with warnings.catch_warnings(action="ignore"):
            is_bearable(None, hint, conf=conf)
    except BeartypeException:
        return _accept

    def check(value: Any) -> Mismatch | None:
        fits = type(value) is hint or is_bearable(value, hint, conf=conf)
        return None if fits else Mismatch(hint, value)

    return check


def _array_check(hint: Any) -> Check:
    def check(value: Any) -> Mismatch | None:
        reason = hint.__instancecheck_str__(value)
        return Mismatch(hint, value, reason) if reason else None

    return check


def _union_check(hint: Any) -> Check:
    alternatives = [compile_hint(part) for part in typing.get_args(hint)]

    def check(value: Any) -> Mismatch | None:
        closest = Mismatch(hint, value)
        for alternative in alternatives:
            if (mismatch := alternative(value)) is None:
                return None
            if mismatch.path or "size" in mismatch.reason:
                closest = mismatch
        return closest

    return check


def _container_check(hint: Any, origin: type, arguments: tuple[Any, ...]) -> Check:
    """Check every item, where beartype would sample one."""
    is_record = origin is tuple and arguments[-1] is not ...
    checks = [compile_hint(argument) for argument in arguments if argument is not ...]

    def items(value: Any) -> Iterable[tuple[Any, Any, Check]]:
        if origin in _MAPPINGS:
            for key, item in value.items():
                yield key, key, checks[0]
                yield key, item, checks[-1]
        else:
            for index, item in enumerate(value):
                yield index, item, checks[index if is_record else 0]

    def check(value: Any) -> Mismatch | None:
        if not isinstance(value, origin) or (is_record and len(value) != len(checks)):
            return Mismatch(hint, value)
        for key, item, check_item in items(value):
            if mismatch := check_item(item):
                return mismatch._replace(path=f"[{key!r}]{mismatch.path}")
        return None

    return check


def compile_hint(hint: Any) -> Check:
    """Turn a resolved annotation into a function that finds a mismatch."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return _accept
    if origin is None and isinstance(hint, type):
        if issubclass(hint, jaxtyping.AbstractArray):
            return _array_check(hint)
    elif origin in (typing.Union, types.UnionType):
        return _union_check(hint)
    elif origin is typing.Final:
        return compile_hint(arguments[0])
    elif arguments and origin in _COLLECTIONS + _MAPPINGS:
        return _container_check(hint, origin, arguments)
    return _beartype_check(hint)


def enclosing_names(qualname: str, annotations: Iterable[Any]) -> dict[str, Any]:
    """What string annotations name among the locals of the enclosing functions."""
    used = {n for a in annotations if isinstance(a, str) for n in re.findall(r"\w+", a)}
    found, frame = {}, inspect.currentframe()
    while used and frame and "<locals>" in qualname:
        if qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            found = {n: v for n, v in frame.f_locals.items() if n in used} | found
        frame = frame.f_back
    return found


def compile_annotation(
    annotation: Any, module_names: dict[str, Any], local_names: Mapping[str, Any]
) -> Check:
    """Resolve one annotation by itself, so that a bad one disables only its check."""
    holder = type("holder", (), {"__annotations__": {"value": annotation}})
    try:
        hints = typing.get_type_hints(
            holder, module_names, dict(local_names), include_extras=True
        )
    except Exception:  # evaluating a string annotation can raise anything
        return _accept
    return compile_hint(hints["value"])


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


def typed(fn: _F, /) -> _F:
    """Check a function's arguments and result against its annotations.

    Axis names are shared between all of them. Put `typed` below a jit decorator:
    the checks then run while tracing, and cost nothing on warm calls.

    Raises:
        jaxtyping.TypeCheckError: From the call, when a value does not fit.

    Examples:
        >>> @jarp.typed
        ... def dot(x: Float[Array, " n"], y: Float[Array, " n"]) -> Float[Array, ""]:
        ...     return x @ y
        >>> dot(jnp.ones(2), jnp.ones(3))
        Traceback (most recent call last):
        jaxtyping.TypeCheckError: dot() argument y: expected Float[Array, 'n'], got...
    """
    if isinstance(fn, classmethod | staticmethod):
        return typing.cast(_F, type(fn)(typed(fn.__func__)))
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(
            f"typed takes a function, got {short(fn)}. To check the fields of a "
            "class, derive it from jarp.Module or decorate it with jarp.define."
        )
    signature = inspect.signature(fn)
    qualname = getattr(fn, "__qualname__", type(fn).__name__)
    title = f"{qualname}()"
    local_names = enclosing_names(qualname, getattr(fn, "__annotations__", {}).values())

    @functools.cache  # resolved late, so that names defined below `fn` are found
    def check_for(name: str) -> Check:
        parameter = signature.parameters.get(name)
        annotation = parameter.annotation if parameter else signature.return_annotation
        if annotation is signature.empty:
            return _accept
        module_names = getattr(inspect.unwrap(fn), "__globals__", {})
        return compile_annotation(annotation, module_names, local_names)

    def arguments(args: Any, kwargs: Any) -> Iterable[tuple[str, Any, Check]]:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            kind, check = signature.parameters[name].kind, check_for(name)
            if kind is inspect.Parameter.VAR_POSITIONAL:
                yield from ((f"{name}[{i}]", v, check) for i, v in enumerate(value))
            elif kind is inspect.Parameter.VAR_KEYWORD:
                yield from ((key, v, check) for key, v in value.items())
            else:
                yield name, value, check

    # The annotation of an async function describes what awaiting it gives.
    returns_now = not inspect.iscoroutinefunction(fn)

    @jaxtyping.jaxtyped(typechecker=None)  # the scope, with "{argument}" axes
    @functools.wraps(fn)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if found := _first_mismatch(arguments(args, kwargs)):
            raise found[1].error(f"{title} argument {found[0]}")
        result = fn(*args, **kwargs)
        returned = [("return value", result, check_for("return"))]
        if returns_now and (found := _first_mismatch(returned)):
            raise found[1].error(f"{title} {found[0]}")
        return result

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (checked if option("typecheck") else fn)(*args, **kwargs)

    return typing.cast(_F, call)
