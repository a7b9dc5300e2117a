"""`filter_jit` and `fallback_jit`.

Equinox traces a call, and a warm call takes a shortcut past it.
"""

import contextlib
import dataclasses
import functools
import pkgutil
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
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
import jax.extend.core
from jaxtyping import Array, PyTree

from jarp_eqx._core._contexts import equations
from jarp_eqx._core._guard import guard_for
from jarp_eqx._core._metadata import Box, is_hashable
from jarp_eqx._core._skeleton import Skeleton, roles_of, split
from jarp_eqx._internals import (
    calls_the_host,
    hide_our_frames,
    ignoring,
    is_compiling,
    jit_inside,
)
from jarp_eqx._text import short
from jarp_eqx._transforms._errors import (
    by_position,
    call_with_callbacks,
    keyword_slots,
    leaves_by_path,
    name_of,
    named,
    posing_as,
    trace_apart,
)
from jarp_eqx._transforms._fallback import as_seen_by_jax, with_fallback
from jarp_eqx._transforms._program import (
    Call,
    Output,
    Program,
    find_program,
    in_progress,
    own_copies,
    programs,
    rebuild_call,
    run_call,
)
from jarp_eqx._transforms._retrace import (
    Outline,
    changes,
    last_traces,
    note_trace,
    outline,
)

_T = TypeVar("_T")
_P = ParamSpec("_P")
_Q = ParamSpec("_Q")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)


# Makes a jit inside another trace leave no equation of its own.
_INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def _trace_call(arrays: Sequence[Array]) -> Output:
    """Trace the user's function so that JAX's errors name it and its arguments."""
    call = rebuild_call(arrays)
    note_trace(call)
    if not is_compiling():
        return run_call(*arrays)
    paths = [path for path, leaf in leaves_by_path(*call) if eqx.is_array(leaf)]

    def trace(run: Callable[..., Output]) -> Callable[..., Output]:
        jitted = jax.jit(run, inline=_INLINE)
        jitted.trace(*arrays)  # if that fails, the outer trace has captured nothing
        return jitted

    return call_with_callbacks(trace, [posing_as(call[0], run_call, paths)])(*arrays)


class _NeedsEquinox(Exception):
    """The program calls the host, whose errors only Equinox's own call reports."""


# From the flat arrays of a call to the arguments of a jit.
_Arrange = Callable[[Sequence[Array]], Sequence[object]]


class EquinoxJit:
    """`eqx.filter_jit` of the call in progress, as a function of its flat arrays.

    Equinox does the tracing. A plain `jax.jit` around it, the shortcut, spares a warm
    call Equinox's binding and partitioning.
    """

    def __init__(self, call: Call, options: Mapping[str, Any]) -> None:
        fn, args, _ = call
        # Donation treats the first argument apart, and `fn` as one of the rest.
        start = len(split(fn)[0])
        stop = start + len(split(args[:1])[0])

        def regroup(arrays: Sequence[_T]) -> tuple[tuple[_T, ...], tuple[_T, ...]]:
            return tuple(arrays[start:stop]), (*arrays[:start], *arrays[stop:])

        def trace(first: tuple[Array, ...], rest: tuple[Array, ...]) -> Output:
            return _trace_call((*rest[:start], *first, *rest[start:]))

        donate = options.get("donate", "none")
        others = {name: value for name, value in options.items() if name != "donate"}
        # To keep quiet, Equinox would use `catch_warnings`, which threads cannot share.
        self._is_quiet, loud = donate.startswith("all"), donate.replace("all", "warn")
        jitted: Any = eqx.filter_jit(named(trace, name_of(fn)), donate=loud, **others)
        self.jitted, self.regroup = jitted, regroup
        # Options count only on an outermost jit, and JAX refuses some on any other.
        inner: Any = eqx.filter_jit(trace) if others else jitted
        first, rest = regroup(range(len(split(call)[0])))
        donated = first * (donate in ("all", "warn")) + rest * (donate != "none")
        flat = _refusing_callbacks(lambda *arrays: inner(*regroup(arrays)))
        settings: dict[str, Any] = {"inline": _INLINE, "donate_argnums": donated}
        self._shortcut: Any = jax.jit(named(flat, name_of(fn)), **settings | others)
        # JAX and Equinox keep each other's cache entries alive until this is called.
        for wrapper in (jitted, inner):
            if clear := getattr(jit_inside(wrapper), "clear_cache", None):
                weakref.finalize(self, clear).atexit = False
        _follow_equinox_clear_caches()

    def __call__(self, *arrays: Array) -> Output:
        if not self._is_quiet:
            return self._run(arrays)
        with ignoring(UserWarning, "Some donated buffers were not"):
            return self._run(arrays)

    def _run(self, arrays: Sequence[Array]) -> Output:
        if shortcut := self._shortcut:
            try:
                return shortcut(*arrays)
            except _NeedsEquinox:
                self._shortcut = None
        return self.jitted(*self.regroup(arrays))

    def lower(self, *arrays: Array) -> tuple[Any, _Arrange]:
        """Lower what a call would run, so that the two share one compilation."""
        if shortcut := self._shortcut:
            try:
                return shortcut.lower(*arrays), tuple
            except _NeedsEquinox:
                self._shortcut = None
        return self.jitted.lower(*self.regroup(arrays)), self.regroup


def _refusing_callbacks(call: Callable[..., Output]) -> Callable[..., Output]:
    def flat(*arrays: Array) -> Output:
        if not is_compiling():
            return call(*arrays)
        closed, result = trace_apart(call, arrays)
        if any(calls_the_host(equation.primitive) for equation in equations(closed)):
            raise _NeedsEquinox
        return jax.extend.core.jaxpr_as_fun(closed)(*arrays), result

    return flat


_on_clear: "weakref.finalize[[], object] | None" = None


def _follow_equinox_clear_caches() -> None:
    """Drop our programs when `eqx.clear_caches` drops its jit of a function of ours."""
    global _on_clear
    if not (_on_clear and _on_clear.alive) and (
        jit := jit_inside(eqx.filter_jit(_forget_all))
    ):
        _on_clear = weakref.finalize(jit, _forget_all)
        _on_clear.atexit = False


def _forget_all() -> None:
    programs.clear()
    last_traces.clear()


MakeCall = Callable[[tuple[object, ...], dict[str, object]], Call]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Stage:
    """A stage of JAX's or Equinox's, and what a later call is checked against."""

    _stage: Any
    _arrange: _Arrange
    _make_call: MakeCall
    _key: Hashable
    _metadata: object  # the key holds while these live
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
            found = changes(self._outline, outline(call)) or ["other metadata"]
            raise TypeError(
                f"This function was compiled for other arguments: {found[0]}. "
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


def lower(program: Program, call: Call, make_call: MakeCall) -> Lowered:
    arrays, skeleton = split(call)
    jit: EquinoxJit = program.compiled
    token = in_progress.set((program, skeleton.metadata))
    try:
        stage, arrange = jit.lower(*arrays)
    finally:
        in_progress.reset(token)
    return Lowered(
        stage, arrange, make_call, skeleton.key(), skeleton.metadata, outline(call)
    )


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
                if not (roles.has_metadata or (program.shared and program.is_stale())):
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
            name = f"{self.__module__}:{self.__qualname__}"
            found = pkgutil.resolve_name(name)
            if getattr(found, "fn", None) is self.fn:
                # The decorator took over the function's name, and this may be a copy.
                return (
                    self.__qualname__
                    if found is self
                    else (pkgutil.resolve_name, (name,))
                )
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
