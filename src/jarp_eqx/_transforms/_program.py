"""A call `(fn, args, kwargs)` as a compiled function of its arrays alone."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core

from jarp_eqx._options import option
from jarp_eqx._transforms._cache import Cache, bound_methods
from jarp_eqx._transforms._signature import named
from jarp_eqx.tree._skeleton import Roles, Skeleton, WeakSkeleton, split

Output = tuple[list[Any], WeakSkeleton]


class _Tracing(threading.local):
    def __init__(self) -> None:
        self.bodies: list[Body] = []


_tracing = _Tracing()


def note_fallback() -> None:
    """Record that the programs now being traced have a Python fallback built in."""
    for body in _tracing.bodies:
        body.has_fallback = True


class Body:
    """What JAX traces. It refers only weakly to the user's functions."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.anchor_ids = set(map(id, skeleton.anchors()))
        self.skeleton = skeleton.weakened(self.anchor_ids)
        self.has_fallback = False

    def __call__(self, arrays: Sequence[Any]) -> Output:
        fn, args, kwargs = self.skeleton.fill(arrays)
        _tracing.bodies.append(self)
        try:
            result = fn(*args, **kwargs)
        finally:
            _tracing.bodies.pop()
        arrays, skeleton = split(result)
        return arrays, skeleton.weakened(self.anchor_ids)


class Program:
    """All that is remembered about calls with the same metadata."""

    def __init__(self, body: Body, compiled: Callable[..., Output]) -> None:
        self.body = body
        self.compiled = compiled
        # Why tracing failed, by the shapes and dtypes that it failed for.
        self.failures: dict[Hashable, str] = {}

    def run(self, arrays: Sequence[Any], roles: Roles) -> Any:
        results, result_skeleton = self.compiled(*arrays)
        if roles.has_numpy:  # JAX reads it in the background, from the user's memory
            concrete = [x for x in results if not isinstance(x, jax.core.Tracer)]
            jax.block_until_ready(concrete)
        return result_skeleton.fill(results)


def find_program(
    cache: Cache[Program],
    skeleton: Skeleton,
    tag: Hashable,
    build: Callable[[Skeleton], Program],
    methods: Sequence[Any] = (),
) -> Program:
    program = cache.get(skeleton, tag, build, methods)
    if program.body.has_fallback:
        if option("fallback") == "raise":  # trace anew, so that the fallback raises
            program = cache.get(skeleton, (tag, "raise"), build, methods)
            program.body.has_fallback = True  # no shortcut may pick it in another mode
            return program
        note_fallback()
    return program


def _build_plain(skeleton: Skeleton) -> Program:
    body = Body(skeleton)
    name = skeleton.metadata()[0].__name__.strip("_")
    return Program(body, jax.jit(named(lambda *xs: body(xs), name)))


_plain_programs: Cache[Program] = Cache()


def plain_program(skeleton: Skeleton, callbacks: Sequence[Any]) -> Program:
    """The program for a call to one of our own functions, under a plain `jax.jit`."""
    methods = bound_methods(callbacks)
    return find_program(_plain_programs, skeleton, None, _build_plain, methods)
