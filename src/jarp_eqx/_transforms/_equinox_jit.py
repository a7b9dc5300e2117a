"""Compile a call through `eqx.filter_jit`, with a shortcut past it for warm calls."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.extend.core
from jaxtyping import Array

from jarp_eqx._tracing import equations, is_compiling
from jarp_eqx._transforms._errors import call_with_callbacks, posing_as, trace_apart
from jarp_eqx._transforms._program import (
    Call,
    Output,
    programs,
    rebuild_call,
    run_call,
)
from jarp_eqx._transforms._retrace import last_traces, note_trace
from jarp_eqx._transforms._signature import leaves_by_path, name_of, named
from jarp_eqx.tree._skeleton import split

_T = TypeVar("_T")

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

        jitted: Any = eqx.filter_jit(named(trace, name_of(fn)), **options)
        self.jitted, self.regroup = jitted, regroup
        self._shortcut, self._is_quiet = None, jitted.filter_warning
        if options.keys() <= {"donate"}:  # the others count only on an outermost jit
            first, rest = regroup(range(len(split(call)[0])))
            donated = first * jitted.donate_first + rest * jitted.donate_rest
            flat = _refusing_callbacks(lambda *arrays: jitted(*regroup(arrays)))
            self._shortcut = jax.jit(
                named(flat, name_of(fn)), inline=_INLINE, donate_argnums=donated
            )
        # JAX and Equinox keep each other's cache entries alive until this is called.
        if clear := getattr(_jit_inside(jitted), "clear_cache", None):
            weakref.finalize(self, clear).atexit = False
        _follow_equinox_clear_caches()

    def __call__(self, *arrays: Array) -> Output:
        if shortcut := self._shortcut:
            try:
                if not self._is_quiet:
                    return shortcut(*arrays)
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Some donated buffers were not")
                    return shortcut(*arrays)
            except _NeedsEquinox:
                self._shortcut = None
        return self.jitted(*self.regroup(arrays))


def _refusing_callbacks(call: Callable[..., Output]) -> Callable[..., Output]:
    def flat(*arrays: Array) -> Output:
        if not is_compiling():
            return call(*arrays)
        closed, result = trace_apart(call, arrays)
        names = {equation.primitive.name for equation in equations(closed)}
        if any("callback" in name or name == "debug_print" for name in names):
            raise _NeedsEquinox
        return jax.extend.core.jaxpr_as_fun(closed)(*arrays), result

    return flat


def _jit_inside(wrapper: object) -> object | None:
    """The one private attribute that we read. Without it, memory is freed later."""
    return getattr(wrapper, "_cached", None)


_on_clear: "weakref.finalize[[], object] | None" = None


def _follow_equinox_clear_caches() -> None:
    """Drop our programs when `eqx.clear_caches` drops its jit of a function of ours."""
    global _on_clear
    if not (_on_clear and _on_clear.alive) and (
        jit := _jit_inside(eqx.filter_jit(_forget_all))
    ):
        _on_clear = weakref.finalize(jit, _forget_all)
        _on_clear.atexit = False


def _forget_all() -> None:
    programs.clear()
    last_traces.clear()
