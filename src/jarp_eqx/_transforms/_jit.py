"""`filter_jit` and `fallback_jit`.

A call is split into arrays and metadata, which picks a `Program`. A guard does both
steps at once for a call like a recent one. The program holds an `EquinoxJit`.
"""

import contextlib
import dataclasses
import pkgutil
import weakref
from collections.abc import Callable, Hashable, Sequence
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
import jax
from jaxtyping import Array, PyTree

from jarp_eqx._internals import hide_our_frames, pickler_copies_scripts
from jarp_eqx._partition._guard import guard_for
from jarp_eqx._partition._metadata import Box, is_hashable
from jarp_eqx._partition._skeleton import Skeleton, roles_of, split
from jarp_eqx._text import short
from jarp_eqx._transforms._equinox_jit import Arrange, EquinoxJit
from jarp_eqx._transforms._fallback import as_seen_by_jax, with_fallback
from jarp_eqx._transforms._program import (
    Program,
    find_program,
    forbids_fallback,
    own_copies,
)
from jarp_eqx._transforms._retrace import Outline, changes, outline
from jarp_eqx._transforms._signatures import (
    Call,
    by_position,
    call_leaves,
    keyword_slots,
    name_of,
)

_P = ParamSpec("_P")
_Q = ParamSpec("_Q")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)

MakeCall = Callable[[tuple[object, ...], dict[str, object]], Call]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Stage:
    """A stage of JAX's or Equinox's, and what a later call is checked against."""

    _stage: Any
    _arrange: Arrange
    _make_call: MakeCall
    _key: Hashable
    _metadata: object  # `_key` contains ids, so keep these objects alive
    _outline: Outline


class Compiled(_Stage):
    """A compiled function, for the shapes and metadata that it was lowered with."""

    @property
    def compiled(self) -> jax.stages.Compiled:
        return getattr(self._stage, "compiled", self._stage)

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        call = self._make_call(args, kwargs)
        arrays, skeleton = split(call)
        if skeleton.key() != self._key:
            differences = changes(self._outline, outline(call)) or ["other metadata"]
            raise TypeError(
                f"This function was compiled for other arguments: {differences[0]}. "
                "Lower and compile it again."
            )
        results, result = self._stage(*self._arrange(own_copies(arrays)))
        return result.fill(results, skeleton.metadata)


class Lowered(_Stage):
    """A traced function that is not compiled yet."""

    @property
    def lowered(self) -> jax.stages.Lowered:
        return getattr(self._stage, "lowered", self._stage)

    def as_text(self) -> str:
        return self._stage.as_text()

    def compile(
        self, compiler_options: dict[str, str | bool] | None = None
    ) -> Compiled:
        stage = self._stage.compile(compiler_options)
        return Compiled(**vars(self) | {"_stage": stage})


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
        program, arrays, metadata = self._prepare(args, kwargs)
        try:
            results, result = program.compiled(arrays, metadata)
        except Exception as error:
            hide_our_frames(error)
            raise
        return result.fill(results, metadata)

    def _prepare(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Program, Sequence[Array], Sequence[object]]:
        """Split a call and find its program: by a guard if one fits, or by its key."""
        call = self._as_call(args, kwargs) if kwargs else (self.fn, args, kwargs)
        recent = getattr(self, "_recent", ())  # unflatten sets only the fields
        for reference in recent:
            program = reference()
            if program and (guard := program.guard) and (leaves := guard(call)):
                arrays, metadata = leaves
                roles = roles_of(tuple(map(type, arrays)))
                if (
                    roles.has_metadata  # where the first call had an array
                    or program.forbids_fallback != forbids_fallback()
                    or (program.shared and program.is_stale())
                ):
                    continue
                if roles.has_numpy:
                    arrays = own_copies(arrays)
                return program, arrays, metadata
        arrays, skeleton = split(call)
        program = self._find(call, skeleton)
        program.guard = program.guard or guard_for(call)
        others = [r for r in recent if r() and r() is not program]
        latest = weakref.ref(program), *others[: _MAX_RECENT - 1]
        object.__setattr__(self, "_recent", latest)
        return program, own_copies(arrays), skeleton.metadata

    def _as_call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Call:
        return self.fn, by_position(self._slots, args, kwargs), kwargs

    def _find(self, call: Call, skeleton: Skeleton) -> Program:
        def build() -> EquinoxJit:
            if not all(map(is_hashable, skeleton.metadata)):
                raise _unhashable(call)
            options = self._options.value if self._options else {}
            return EquinoxJit(call, skeleton, options)

        return find_program(skeleton, (FilterJit, self._options), build)

    def lower(self, /, *args: object, **kwargs: object) -> Lowered:
        call = self._as_call(args, kwargs)
        arrays, skeleton = split(call)
        jit: EquinoxJit = self._find(call, skeleton).compiled
        stage, arrange = jit.lower(arrays, skeleton.metadata)
        key, metadata = skeleton.key(), skeleton.metadata
        return Lowered(stage, arrange, self._as_call, key, metadata, outline(call))

    def __get__(
        self, instance: object, owner: type | None = None
    ) -> Callable[..., Any]:
        if instance is None:
            return self
        bound = object.__new__(eqx.Partial)  # its constructor costs more than the call
        vars(bound).update(func=self, args=(instance,), keywords={})
        return bound

    def __reduce__(self) -> str | tuple[Callable[..., object], tuple[object, ...]]:
        by_value = _wrap, (type(self), self.fn, self._options and self._options.value)
        if self.__module__ == "__main__" and pickler_copies_scripts():
            return by_value
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            name = f"{self.__module__}:{self.__qualname__}"
            original = pkgutil.resolve_name(name)
            # A decorator has taken over the function's name, so store that name.
            if original is self:
                return self.__qualname__
            if getattr(original, "fn", None) is self.fn:  # this is a copy of it
                return pkgutil.resolve_name, (name,)
        return by_value


class FallbackJit(FilterJit):
    """What `fallback_jit` returns."""

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        program, arrays, metadata = self._prepare(args, dict(kwargs))

        def in_jax() -> PyTree:
            results, result = program.compiled(arrays, metadata)
            return result.fill(results, metadata)

        def in_python(cause: str) -> PyTree:
            fn, own_args, own_kwargs = as_seen_by_jax((self.fn, args, kwargs))
            return as_seen_by_jax(fn(*own_args, **own_kwargs))

        return with_fallback(self.fn, program, arrays, in_jax, in_python)


def _unhashable(call: Call) -> TypeError:
    path, part = next(
        (path, part)
        for path, part in call_leaves(call)
        if not eqx.is_array(part.value) and not is_hashable(part.value)
    )
    value = "" if part.is_hidden else f": {short(part.value)}"
    return TypeError(
        f"{name_of(call[0])}() argument {path} is neither an array nor hashable{value} "
        f"({type(part.value).__name__}). Pass a hashable value, such as a tuple, "
        "frozenset or frozen dataclass, or hold it in a static() field."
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
    vars(wrapper)["fn"] = fn  # Equinox stored a copy, which would miss assignments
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

    Use it wherever you would use `equinox.filter_jit`, through which it traces. It
    differs in four ways:

    - A warm call has less overhead.
    - Metadata of another type is other metadata: `1`, `1.0` and `True` each get a
      trace of their own, as do `0.0` and `-0.0`.
    - The compiled programs are freed when the function is.
    - Like `jax.jit`, it returns before the result is ready.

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

    It falls back only if tracing needs a concrete value, as `if x > 0` does, and then
    issues a [`FallbackWarning`][jarp_eqx.FallbackWarning]. Any other error is raised.
    The arguments are those of [`filter_jit`][jarp_eqx.filter_jit].

    Examples:
        >>> @jarp.fallback_jit
        ... def positive(x):
        ...     return x[x > 0]
        >>> with jarp.options(fallback="silent"):
        ...     positive(jnp.array([-1, 2]))
        Array([2], dtype=int32)
    """
    return _wrap(FallbackJit, fun, {"donate": donate, **jit_options})
