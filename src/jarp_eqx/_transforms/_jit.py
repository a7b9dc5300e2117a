"""`filter_jit` and `fallback_jit`."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import (
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    overload,
)

import equinox as eqx

from jarp_eqx._text import short
from jarp_eqx._transforms._equinox_jit import JitProgram, programs
from jarp_eqx._transforms._fallback import as_seen_by_jax, with_fallback
from jarp_eqx._transforms._guard import Recent
from jarp_eqx._transforms._program import Program, find_program
from jarp_eqx._transforms._signature import by_position, keyword_slots, name_of
from jarp_eqx._transforms._stages import Lowered
from jarp_eqx.tree._metadata import Box
from jarp_eqx.tree._skeleton import Roles, Skeleton, split

_P = ParamSpec("_P")
_Q = ParamSpec("_Q")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)

Donate = Literal["all", "all-except-first", "warn", "warn-except-first", "none"]


class Jitted(Protocol[_P, _R_co]):
    """What type checkers see: the function's own signature, and `lower`."""

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...
    def lower(self, *args: _P.args, **kwargs: _P.kwargs) -> Lowered: ...
    @overload
    def __get__(self, instance: None, owner: Any = None, /) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, _Q], _R]", instance: Any, owner: Any = None, /
    ) -> Callable[_Q, _R]: ...


class FilterJit(eqx.Module):
    __slots__ = ("_recent",)  # outside `__dict__`, and so no part of the PyTree

    fn: Any
    _slots: tuple[str | None, ...] = eqx.field(static=True, repr=False)
    _options: Box | None = eqx.field(static=True, repr=False)

    # Equinox's version, which makes methods PyTrees, is too slow for a warm call.
    __getattribute__ = object.__getattribute__

    @property
    def __wrapped__(self) -> Any:
        return self.fn

    def _split(self, args: Any, kwargs: Any) -> tuple[list[Any], Skeleton]:
        return split((self.fn, by_position(self._slots, args, kwargs), kwargs))

    def _build(self, skeleton: Skeleton) -> Program:
        options = self._options.value if self._options else {}
        return JitProgram(skeleton, options, may_fail=isinstance(self, FallbackJit))

    def _find(self, skeleton: Skeleton) -> Any:
        return find_program(
            programs, skeleton, (type(self), self._options), self._build
        )

    def _prepare(self, args: Any, kwargs: Any) -> tuple[Any, Sequence[Any], Roles]:
        """Find a call's program and arrays, among those of recent calls first."""
        if kwargs:
            args = by_position(self._slots, args, kwargs)
        recent = getattr(self, "_recent", None)
        if recent is None:  # unflatten makes wrappers too, and sets only the fields
            object.__setattr__(self, "_recent", recent := Recent())
        if found := recent.find([self.fn, args, kwargs]):
            return found
        arrays, skeleton = self._split(args, kwargs)
        recent.add(program := self._find(skeleton))
        return program, arrays, skeleton.roles

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        program, arrays, roles = self._prepare(args, kwargs)
        return program.run(arrays, roles)

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        arrays, skeleton = self._split(args, kwargs)
        program = self._find(skeleton)
        lowered = program.jitted.lower(*program.regroup(arrays))
        return Lowered(lowered, program, skeleton.snapshot(), self._split)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        bound = object.__new__(eqx.Partial)  # its constructor costs more than the call
        vars(bound).update(func=self, args=(instance,), keywords={})
        return bound

    def __reduce__(self) -> Any:
        if getattr(_lookup(self), "fn", None) is self.fn:
            return self.__qualname__  # the decorator took over the function's name
        return _wrap, (type(self), self.fn, self._options and self._options.value)


def _lookup(wrapper: Any) -> Any:
    try:
        return pkgutil.resolve_name(f"{wrapper.__module__}:{wrapper.__qualname__}")
    except (AttributeError, ImportError, ValueError):
        return None


class FallbackJit(FilterJit):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        program, arrays, roles = self._prepare(args, dict(kwargs))

        def in_python() -> Any:
            fn, own_args, own_kwargs = as_seen_by_jax((self.fn, args, kwargs))
            return as_seen_by_jax(fn(*own_args, **own_kwargs))

        in_jax = functools.partial(program.run, arrays, roles)
        name = program.name
        return with_fallback(name, program, arrays, in_jax, in_python)


def _wrap(cls: type[FilterJit], fn: Any, options: dict[str, Any] | None) -> Any:
    options = {k: v for k, v in (options or {}).items() if (k, v) != ("donate", "none")}
    if fn is None:
        return lambda fn: _wrap(cls, fn, options)
    if not callable(fn):
        raise TypeError(f"Only a function can be compiled, got {short(fn)}.")
    if options:
        eqx.filter_jit(name_of, **options)  # refuses a bad option now, not at the call
    wrapper = cls(fn, keyword_slots(fn), Box(options) if options else None)
    wrapper = eqx.module_update_wrapper(wrapper)
    vars(wrapper)["fn"] = fn  # that made a copy, which would miss later assignments
    return wrapper


@overload
def filter_jit(
    fun: Callable[_P, _R], *, donate: Donate = "none", **jit_options: Any
) -> Jitted[_P, _R]: ...
@overload
def filter_jit(
    *, donate: Donate = "none", **jit_options: Any
) -> Callable[[Callable[_P, _R]], Jitted[_P, _R]]: ...
def filter_jit(fun: Any = None, *, donate: Donate = "none", **jit_options: Any) -> Any:
    """Compile a function, tracing its arrays and holding everything else static.

    This is a drop-in for `equinox.filter_jit`, and traces through it. It tells
    `1` from `1.0` and `0.0` from `-0.0`, frees its programs when the function
    dies, and has less overhead on warm calls.

    Args:
        fun: A function, method or callable module. Leave it out to get a decorator.
        donate: Which arguments' buffers the program may reuse, as in Equinox.
        **jit_options: Passed on to `jax.jit`.

    Examples:
        >>> @jarp.filter_jit
        ... def reduce(x, how):
        ...     return x.sum() if how == "sum" else x.max()
        >>> reduce(jnp.arange(4), "sum"), reduce(jnp.arange(4), how="max")
        (Array(6, dtype=int32), Array(3, dtype=int32))
    """
    return _wrap(FilterJit, fun, {"donate": donate, **jit_options})


@overload
def fallback_jit(
    fun: Callable[_P, _R], *, donate: Donate = "none", **jit_options: Any
) -> Jitted[_P, _R]: ...
@overload
def fallback_jit(
    *, donate: Donate = "none", **jit_options: Any
) -> Callable[[Callable[_P, _R]], Jitted[_P, _R]]: ...
def fallback_jit(
    fun: Any = None, *, donate: Donate = "none", **jit_options: Any
) -> Any:
    """Compile a function if JAX can trace it, and run it in Python if not.

    The arguments are those of [`filter_jit`][jarp_eqx.filter_jit]. Only the want of
    a concrete value leads to Python, with a
    [`FallbackWarning`][jarp_eqx.FallbackWarning]; other errors propagate.

    Examples:
        >>> @jarp.fallback_jit
        ... def positive(x):
        ...     return x[x > 0]
        >>> with jarp.options(fallback="silent"):
        ...     positive(jnp.array([-1, 2]))
        Array([2], dtype=int32)
    """
    return _wrap(FallbackJit, fun, {"donate": donate, **jit_options})
