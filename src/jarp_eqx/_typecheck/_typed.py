"""`typed`: check the calls of a function."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jaxtyping

from jarp_eqx._options import option
from jarp_eqx._text import short
from jarp_eqx._typecheck._annotations import compile_annotation, enclosing_names
from jarp_eqx._typecheck._axes import _first_mismatch
from jarp_eqx._typecheck._hints import _accept
from jarp_eqx._typecheck._mismatch import Check

_F = TypeVar("_F", bound=Callable[..., Any])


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
