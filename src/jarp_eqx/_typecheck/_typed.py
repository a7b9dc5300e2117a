"""`typed`: check the calls of a function."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast, overload

import jaxtyping

from jarp_eqx._options import option
from jarp_eqx._text import short
from jarp_eqx._typecheck._annotations import (
    Hint,
    Namespace,
    enclosing_names,
    signature_of,
)
from jarp_eqx._typecheck._axes import Axes, Mismatch
from jarp_eqx._typecheck._hints import Check, is_unpacked

_F = TypeVar("_F", bound=Callable[..., object])

_SUSPENDING = (
    inspect.isgeneratorfunction,
    inspect.isasyncgenfunction,
    inspect.iscoroutinefunction,
)


def checks_are_on() -> bool:
    """Whether neither our option nor jaxtyping's has switched the checks off."""
    return option("typecheck") and not jaxtyping.config.jaxtyping_disable


class _Contract:
    """The annotations of one function, and the checks that they ask of a call.

    They are read at the first call, so that names defined below the function exist.
    """

    def __init__(self, fn: Callable[..., object], share_axes: bool) -> None:
        self.fn, self.share_axes = fn, share_axes
        self.name = getattr(fn, "__qualname__", type(fn).__name__)
        self.enclosing = enclosing_names(fn)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return signature_of(self.fn)

    def _check(self, subject: str, annotation: Hint) -> Check:
        subject = f"{self.name}() {subject}"
        names = Namespace.of_function(self.fn, subject, self.enclosing)
        hint = Any if annotation is self.signature.empty else names.resolve(annotation)
        return Check(hint, names, "shared" if self.share_axes else "class")

    @functools.cached_property
    def checks(self) -> dict[str, Check]:
        """One for each parameter, and one for `"return"`."""
        checks = {}
        for name, parameter in self.signature.parameters.items():
            checks[name] = each = self._check(f"argument {name}", parameter.annotation)
            if parameter.kind is parameter.VAR_POSITIONAL:
                items = each.hint if is_unpacked(each.hint) else (each.hint, ...)
                checks[name] = each.of(tuple[items])  # pyright: ignore[reportInvalidTypeForm]
        # Over `contextmanager`, the annotation is that of the generator inside.
        inner, result = inspect.unwrap(self.fn), self.signature.return_annotation
        if any(test(inner) and not test(self.fn) for test in _SUSPENDING):
            result = Any
        return checks | {"return": self._check("return value", result)}

    @functools.cached_property
    def written_axes(self) -> str:
        return " ".join(check.written_axes() for check in self.checks.values())

    def bind(
        self, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> tuple[Axes, list[tuple[Check, object, str]]]:
        """The axis names of a new call, and its arguments. Defaults are trusted."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}() {error}") from None
        items = []
        for name, value in bound.arguments.items():
            kind = self.signature.parameters[name].kind
            named = value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
            items += [(self.checks[name], x, f"argument {k}") for k, x in named.items()]
        bound.apply_defaults()
        return Axes(bound.arguments, self.written_axes), items

    def check_result(self, result: object, axes: Axes) -> Mismatch | None:
        if result is NotImplemented and self.name.endswith("__"):  # as from `__eq__`
            return None
        return axes.check([(self.checks["return"], result, "return value")])

    def require(self, mismatch: Mismatch | None) -> None:
        if mismatch:
            raise mismatch.error(f"{self.name}() ")

    def call(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
        axes, items = self.bind(args, kwargs)

        # The body runs in the scope too, so that its `isinstance` tests share names.
        def job() -> object:
            self.require(axes.check(items))
            result = self.fn(*args, **kwargs)
            self.require(self.check_result(result, axes))
            return result

        return axes.run(job)

    async def call_async(
        self, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        # A scope belongs to the thread, so it must be closed while other tasks run.
        axes, items = self.bind(args, kwargs)
        self.require(axes.run(lambda: axes.check(items)))
        result = await cast(Any, self.fn(*args, **kwargs))
        self.require(axes.run(lambda: self.check_result(result, axes)))
        return result


def _with_checks(fn: Callable[..., Any], share_axes: bool) -> Callable[..., object]:
    contract = _Contract(fn, share_axes)

    def is_on() -> bool:
        return checks_are_on() and not attributes.get("__no_type_check__")

    def call(*args: object, **kwargs: object) -> object:
        return contract.call(args, kwargs) if is_on() else fn(*args, **kwargs)

    async def call_async(*args: object, **kwargs: object) -> object:
        if is_on():
            return await contract.call_async(args, kwargs)
        return await fn(*args, **kwargs)

    wrapper = call_async if inspect.iscoroutinefunction(fn) else call
    attributes = vars(wrapper)  # `no_type_check` marks these, from above or below us
    functools.update_wrapper(wrapper, fn)
    if sys.version_info < (3, 14):  # Equinox edits the annotations of an `__init__`
        wrapper.__annotations__ = dict(wrapper.__annotations__)
    return wrapper


@overload
def typed(fn: _F, /, *, share_axes: bool = False) -> _F: ...
@overload
def typed(*, share_axes: bool = False) -> Callable[[_F], _F]: ...
def typed(fn: object = ..., /, *, share_axes: bool = False) -> object:
    """Check a function's arguments and result against its annotations.

    Axis names are shared between all of them. Put `typed` below a jit decorator:
    the checks then run while tracing, and cost nothing on warm calls.

    Args:
        fn: The function or method. Leave it out to get a decorator.
        share_axes: Whether the fields of each module among the arguments, `self`
            and the result use the call's axis names too. Modules nested in those
            keep their own.

    Raises:
        jaxtyping.TypeCheckError: From the call, when a value does not fit.

    Examples:
        >>> class Rod(jarp.Module):
        ...     x: Float[Array, " n"] = jarp.array()
        >>> @jarp.typed(share_axes=True)
        ... def work(rod: Rod, force: Float[Array, " n"]) -> Float[Array, ""]:
        ...     return jnp.sum(rod.x * force)
        >>> work(Rod([1.0, 2.0]), jnp.ones(2))
        Array(3., dtype=float32)
        >>> work(Rod([1.0, 2.0]), jnp.ones(1))
        Traceback (most recent call last):
        jaxtyping.TypeCheckError: work() argument force: ... set by argument rod.x...
    """
    decorate: Callable[..., Any] = functools.partial(typed, share_axes=share_axes)
    if fn is ...:
        return decorate
    if isinstance(fn, classmethod | staticmethod):
        return type(fn)(decorate(fn.__func__))
    if isinstance(fn, property):
        methods: list[Any]
        methods = [decorate(m) if m else None for m in (fn.fget, fn.fset, fn.fdel)]
        return type(fn)(*methods, doc=fn.__doc__)
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(
            f"typed takes a function, got {short(fn)}. To check the fields of a "
            "class, derive it from jarp.Module or decorate it with jarp.define."
        )
    return _with_checks(fn, share_axes)
