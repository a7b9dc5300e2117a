"""What `filter_jit` compiles for the calls that have one skeleton.

The user's function runs inside three traces, each with one job:

1. A plain `jax.jit` on flat arrays is the shortcut, which is all that a warm call runs.
2. `eqx.filter_jit` traces. A program with host callbacks is also called through it,
   since only Equinox's own call reports the errors of `eqx.error_if`.
3. `trace_as` makes JAX's errors name the user's function and its arguments.
"""

import contextvars
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array

from jarp_eqx._internals import (
    calls_the_host,
    equations,
    ignoring,
    is_compiling,
    jit_inside,
)
from jarp_eqx._partition._skeleton import Skeleton, split
from jarp_eqx._transforms._program import Result, programs
from jarp_eqx._transforms._retrace import last_traces, note_trace
from jarp_eqx._transforms._signatures import Call, call_leaves, name_of, named
from jarp_eqx._transforms._tracing import INLINE, trace_as

_T = TypeVar("_T")

Output = tuple[list[Array], Result]
# From the flat arrays of a call to the arguments of a lowered function.
Arrange = Callable[[Sequence[Array]], Sequence[object]]


class _NeedsEquinox(Exception):
    """The program calls the host, so the shortcut must not run it."""


def _donated(
    donate: str, first: tuple[int, ...], rest: tuple[int, ...]
) -> tuple[int, ...]:
    """Which arrays `donate` gives up, of the first argument and of the rest."""
    donates_first, donates_rest = donate in ("all", "warn"), donate != "none"
    if donates_first:
        return first + rest
    return rest if donates_rest else ()


class EquinoxJit:
    """`eqx.filter_jit` of a call, as a function of the call's arrays and metadata."""

    def __init__(
        self, call: Call, skeleton: Skeleton, options: Mapping[str, Any]
    ) -> None:
        fn, args, _ = call
        self._treedef, self._roles = skeleton.treedef, skeleton.roles
        # Donation treats the first argument apart, and `fn` as one of the rest.
        start = len(split(fn)[0])
        stop = start + len(split(args[:1])[0])

        def regroup(arrays: Sequence[_T]) -> tuple[tuple[_T, ...], tuple[_T, ...]]:
            return tuple(arrays[start:stop]), (*arrays[:start], *arrays[stop:])

        def trace(first: tuple[Array, ...], rest: tuple[Array, ...]) -> Output:
            jit, metadata = _in_progress.get()
            return jit._trace((*rest[:start], *first, *rest[start:]), metadata)

        donate = options.get("donate", "none")
        others = {name: value for name, value in options.items() if name != "donate"}
        # To keep quiet, Equinox would use `catch_warnings`, which threads cannot share.
        self._is_quiet, loud = donate.startswith("all"), donate.replace("all", "warn")
        jitted: Any = eqx.filter_jit(named(trace, name_of(fn)), donate=loud, **others)
        self._jitted, self._regroup = jitted, regroup
        # Options count only on an outermost jit, and JAX refuses some on any other.
        inner: Any = eqx.filter_jit(trace) if others else jitted
        donated = _donated(donate, *regroup(range(skeleton.num_arrays)))
        flat = named(lambda *arrays: inner(*regroup(arrays)), name_of(fn))
        settings: dict[str, Any] = {"inline": INLINE, "donate_argnums": donated}
        self._shortcut: Any = jax.jit(flat, **settings | others)
        self._traced: Callable[..., Output] | None = None  # by a shortcut that gave up
        # JAX and Equinox keep each other's cache entries alive until this is called.
        for wrapper in (jitted, inner):
            if clear := getattr(jit_inside(wrapper), "clear_cache", None):
                weakref.finalize(self, clear).atexit = False
        _follow_equinox_clear_caches()

    def __call__(self, arrays: Sequence[Array], metadata: Sequence[object]) -> Output:
        if self._is_quiet:
            with ignoring(UserWarning, "Some donated buffers were not"):
                return self._apply(operator.call, arrays, metadata)
        return self._apply(operator.call, arrays, metadata)

    def lower(
        self, arrays: Sequence[Array], metadata: Sequence[object]
    ) -> tuple[Any, Arrange]:
        """Lower what a call would run, so that the two share one compilation."""
        stage = self._apply(lambda jitted, *args: jitted.lower(*args), arrays, metadata)
        return stage, tuple if self._shortcut else self._regroup

    def _apply(
        self,
        use: Callable[..., Any],
        arrays: Sequence[Array],
        metadata: Sequence[object],
    ) -> Any:
        """Give `use` the shortcut or else Equinox's jit, and the arguments for it."""
        token = _in_progress.set((self, metadata))
        try:
            if shortcut := self._shortcut:
                try:
                    return use(shortcut, *arrays)
                except _NeedsEquinox:
                    self._shortcut = None
            return use(self._jitted, *self._regroup(arrays))
        finally:
            _in_progress.reset(token)

    def _trace(self, arrays: Sequence[Array], metadata: Sequence[object]) -> Output:
        inlined, self._traced = self._traced, None
        if inlined is not None:
            return inlined(*arrays)
        skeleton = Skeleton(self._treedef, self._roles, metadata)
        call: Call = skeleton.fill(arrays)
        note_trace(call)

        def run(*arrays: Array) -> Output:
            fn, args, kwargs = skeleton.fill(arrays)
            results, rest = split(fn(*args, **kwargs))
            return results, Result(rest, metadata)

        if not is_compiling():
            return run(*arrays)
        paths = [path for path, part in call_leaves(call) if eqx.is_array(part.value)]
        inlined, traced = trace_as(call[0], run, paths, arrays)
        primitives = (equation.primitive for equation in equations(traced.jaxpr))
        if self._shortcut and any(map(calls_the_host, primitives)):
            self._traced = inlined
            raise _NeedsEquinox
        return inlined(*arrays)


# The innermost call that is running. Its metadata comes this way, and not as a static
# argument, so that JAX's caches neither hash it nor keep it alive.
_in_progress: contextvars.ContextVar[tuple[EquinoxJit, Sequence[object]]]
_in_progress = contextvars.ContextVar("jarp_eqx.call")

_on_clear: "weakref.finalize[[], object] | None" = None


def _follow_equinox_clear_caches() -> None:
    """Drop our programs at `eqx.clear_caches`, which has no hook.

    It does drop Equinox's jit of each function, so we watch one such jit.
    """
    global _on_clear
    if not (_on_clear and _on_clear.alive) and (
        jit := jit_inside(eqx.filter_jit(_forget_all))
    ):
        _on_clear = weakref.finalize(jit, _forget_all)
        _on_clear.atexit = False


def _forget_all() -> None:
    programs.clear()
    last_traces.clear()
