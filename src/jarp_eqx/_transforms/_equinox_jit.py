"""Compile a call through `eqx.filter_jit`, with a shortcut past it for warm calls."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.extend.core
import numpy as np

from jarp_eqx._text import short
from jarp_eqx._tracing import equations, is_compiling
from jarp_eqx._transforms._cache import Cache
from jarp_eqx._transforms._failed_trace import trace_apart
from jarp_eqx._transforms._guard import guard_for
from jarp_eqx._transforms._program import Body, Output, Program
from jarp_eqx._transforms._retrace import last_traces, note_trace
from jarp_eqx._transforms._signature import by_name, name_of, named
from jarp_eqx.tree._metadata import is_hashable
from jarp_eqx.tree._skeleton import Roles, Skeleton, split
from jarp_eqx.tree._walk import leaf_paths

programs: Cache[Program] = Cache()
# Under an outer jit, the shortcut leaves no equation of its own.
_INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def _jit_inside(wrapper: Any) -> Any:
    """The one private attribute that we read. Without it, memory is freed later."""
    return getattr(wrapper, "_cached", None)


def _sentinel() -> None:
    """Equinox caches a jit for this function, and drops it in `eqx.clear_caches`."""


def _forget_all(_: Any, caches: Any = (programs, last_traces)) -> None:
    for cache in caches:  # bound early, since this also runs as Python shuts down
        cache.clear()


_watcher: weakref.ref[Any] | None = None


def _follow_equinox_clear_caches() -> None:
    global _watcher
    if _watcher is None or _watcher() is None:
        with contextlib.suppress(TypeError):
            jit = _jit_inside(eqx.filter_jit(_sentinel))
            _watcher = weakref.ref(jit, _forget_all)


class _CallsHost(Exception):
    """The program has a host callback, whose errors Equinox must get to report."""


def _calls_host(jaxpr: Any) -> bool:
    names = {equation.primitive.name for equation in equations(jaxpr)}
    return any("callback" in name or name == "debug_print" for name in names)


def _shortcut(call: Callable[..., Output], name: str) -> Callable[..., Output]:
    def flat(*arrays: Any) -> Output:
        if not is_compiling():
            return call(*arrays)
        closed, skeleton = trace_apart(call, arrays)
        if _calls_host(closed):
            raise _CallsHost
        return jax.extend.core.jaxpr_as_fun(closed)(*arrays), skeleton

    return jax.jit(named(flat, name), inline=_INLINE)


class JitProgram(Program):
    def __init__(
        self, skeleton: Skeleton, options: Mapping[str, Any], may_fail: bool
    ) -> None:
        body = Body(skeleton)
        stand_ins = [np.zeros(()) for _ in range(sum(skeleton.roles.is_array))]
        call = fn, args, kwargs = skeleton.fill(stand_ins)
        if not all(map(is_hashable, skeleton.metadata())):
            raise _unhashable(fn, args, kwargs)
        name = self.name = name_of(fn)
        self.guard = guard_for(call, stand_ins, body.anchor_ids)
        # Donation treats the first argument apart, and `fn` as one of the rest.
        start = len(split(fn)[0])
        stop = start + len(split(args[:1])[0])

        def trampoline(first: tuple[Any, ...], rest: tuple[Any, ...]) -> Output:
            arrays = (*rest[:start], *first, *rest[start:])
            note_trace(body.skeleton, arrays)
            if not (may_fail and is_compiling()):
                return body(arrays)
            closed, result = trace_apart(named(lambda *xs: body(xs), name), arrays)
            return jax.extend.core.jaxpr_as_fun(closed)(*arrays), result

        def regroup(arrays: Any) -> tuple[Any, Any]:
            return tuple(arrays[start:stop]), (*arrays[:start], *arrays[stop:])

        jitted = eqx.filter_jit(named(trampoline, name), **options)
        self.jitted, self.regroup = jitted, regroup
        self.through_equinox = lambda *arrays: jitted(*regroup(arrays))
        shortcut = not options and _shortcut(self.through_equinox, name)
        super().__init__(body, shortcut or self.through_equinox)
        # JAX and Equinox keep each other's cache entries alive until this is called.
        if clear := getattr(_jit_inside(jitted), "clear_cache", None):
            weakref.finalize(self, clear).atexit = False
        _follow_equinox_clear_caches()

    def run(self, arrays: Sequence[Any], roles: Roles) -> Any:
        try:
            return Program.run(self, arrays, roles)
        except _CallsHost:
            self.compiled = self.through_equinox
        return Program.run(self, arrays, roles)


def _unhashable(fn: Any, args: Any, kwargs: Any) -> TypeError:
    tree = {"<function>": fn, **by_name(fn, args, kwargs)}
    leaves = zip(leaf_paths(tree), jax.tree.leaves(tree), strict=True)
    path, leaf = next(
        (path, leaf)
        for path, leaf in leaves
        if not eqx.is_array(leaf) and not is_hashable(leaf)
    )
    return TypeError(
        f"{name_of(fn)}() argument {path} is neither an array nor hashable: "
        f"{short(leaf)} ({type(leaf).__name__}). Pass a hashable value, such as a "
        "tuple, frozenset or frozen dataclass, or hold it in a static() field."
    )
