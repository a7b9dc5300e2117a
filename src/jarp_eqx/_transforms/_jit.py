"""`filter_jit` and `fallback_jit`."""

import contextlib
import functools
import pkgutil
import weakref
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
from jaxtyping import Array, PyTree

from jarp_eqx._text import short
from jarp_eqx._transforms._equinox_jit import EquinoxJit
from jarp_eqx._transforms._errors import hide_our_frames
from jarp_eqx._transforms._fallback import as_seen_by_jax, with_fallback
from jarp_eqx._transforms._program import Call, Program, find_program
from jarp_eqx._transforms._signature import (
    by_position,
    keyword_slots,
    leaves_by_path,
    name_of,
)
from jarp_eqx._transforms._stages import Lowered, lower
from jarp_eqx.tree._guard import guard_for
from jarp_eqx.tree._metadata import Box, is_hashable
from jarp_eqx.tree._skeleton import Skeleton, roles_of, split

_P = ParamSpec("_P")
_Q = ParamSpec("_Q")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)

_MAX_RECENT = 8

Donate = Literal["all", "all-except-first", "warn", "warn-except-first", "none"]


class Jitted(Protocol[_P, _R_co]):
    """What type checkers see: the function's own signature, and `lower`."""

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...
    def lower(self, *args: _P.args, **kwargs: _P.kwargs) -> Lowered: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, _Q], _R]",
        instance: object,
        owner: type | None = None,
        /,
    ) -> Callable[_Q, _R]: ...


class FilterJit(eqx.Module):
    """What `filter_jit` returns. Pickles name this class, the next, and `_wrap`."""

    # The programs of recent calls, held weakly. A slot is no part of the PyTree.
    __slots__ = ("_recent",)

    fn: Callable[..., Any]
    _slots: tuple[str | None, ...] = eqx.field(static=True, repr=False)
    _options: Box | None = eqx.field(static=True, repr=False)

    # Equinox's version, which makes methods PyTrees, is too slow for a warm call.
    __getattribute__ = object.__getattribute__

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.fn

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        program, arrays, metadata, has_numpy = self._prepare(args, kwargs)
        try:
            return program.run(arrays, metadata, has_numpy)
        except Exception as error:
            hide_our_frames(error)
            raise

    def _prepare(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Program, Sequence[Array], Sequence[object], bool]:
        """Split a call and find its program: by a guard if one fits, or by its key."""
        call = self._as_call(args, kwargs) if kwargs else (self.fn, args, kwargs)
        recent = getattr(self, "_recent", ())  # unflatten sets only the fields
        for reference in recent:
            program = reference()
            if program and (guard := program.guard) and (found := guard(call)):
                roles = roles_of(tuple(map(type, found[0])))
                if not roles.has_metadata:
                    return program, found[0], found[1], roles.has_numpy
        arrays, skeleton = split(call)
        program = self._find(call, skeleton)
        if not program.has_fallback:
            program.guard = program.guard or guard_for(call)
            others = [r for r in recent if r() and r() is not program]
            latest = weakref.ref(program), *others[: _MAX_RECENT - 1]
            object.__setattr__(self, "_recent", latest)
        return program, arrays, skeleton.metadata, skeleton.roles.has_numpy

    def _as_call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Call:
        return self.fn, by_position(self._slots, args, kwargs), kwargs

    def _find(self, call: Call, skeleton: Skeleton) -> Program:
        def build() -> EquinoxJit:
            if not all(map(is_hashable, skeleton.metadata)):
                raise _unhashable(call)
            return EquinoxJit(call, self._options.value if self._options else {})

        return find_program(skeleton, (FilterJit, self._options), build)

    def lower(self, /, *args: object, **kwargs: object) -> Lowered:
        call = self._as_call(args, kwargs)
        return lower(self._find(call, split(call)[1]), call, self._as_call)

    def __get__(
        self, instance: object, owner: type | None = None
    ) -> Callable[..., Any]:
        if instance is None:
            return self
        bound = object.__new__(eqx.Partial)  # its constructor costs more than the call
        vars(bound).update(func=self, args=(instance,), keywords={})
        return bound

    def __reduce__(self) -> str | tuple[Callable[..., object], tuple[object, ...]]:
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            named = pkgutil.resolve_name(f"{self.__module__}:{self.__qualname__}")
            if getattr(named, "fn", None) is self.fn:
                return self.__qualname__  # the decorator took over the function's name
        options = self._options and self._options.value
        return _wrap, (type(self), self.fn, options)


class FallbackJit(FilterJit):
    """What `fallback_jit` returns."""

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        program, arrays, metadata, has_numpy = self._prepare(args, dict(kwargs))

        def in_python() -> PyTree:
            fn, own_args, own_kwargs = as_seen_by_jax((self.fn, args, kwargs))
            return as_seen_by_jax(fn(*own_args, **own_kwargs))

        in_jax = functools.partial(program.run, arrays, metadata, has_numpy)
        return with_fallback(self.fn, program, arrays, in_jax, in_python)


def _unhashable(call: Call) -> TypeError:
    path, leaf = next(
        (path, leaf)
        for path, leaf in leaves_by_path(*call)
        if not eqx.is_array(leaf) and not is_hashable(leaf)
    )
    return TypeError(
        f"{name_of(call[0])}() argument {path} is neither an array nor hashable: "
        f"{short(leaf)} ({type(leaf).__name__}). Pass a hashable value, such as a "
        "tuple, frozenset or frozen dataclass, or hold it in a static() field."
    )


def _wrap(
    cls: type[FilterJit], fn: Callable[..., Any] | None, options: dict[str, Any] | None
) -> Any:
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
def filter_jit(
    fun: Callable[..., Any] | None = None,
    *,
    donate: Donate = "none",
    **jit_options: Any,
) -> Any:
    """Compile a function, tracing its arrays and holding everything else static.

    This is a drop-in for `equinox.filter_jit`, and traces through it. It tells
    `1` from `1.0` and `0.0` from `-0.0`, frees its programs when the function
    dies, and has less overhead on warm calls. Like `jax.jit`, it returns before the
    result is ready.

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
    fun: Callable[..., Any] | None = None,
    *,
    donate: Donate = "none",
    **jit_options: Any,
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
