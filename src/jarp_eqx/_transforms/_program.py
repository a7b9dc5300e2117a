"""The one cache of programs, which every transform and loop goes through.

A call `(fn, args, kwargs)` is split into arrays and a skeleton. `find_program` gives
the `Program` for that skeleton, and `Program.run` hands it the arrays. If JAX has to
trace, `run_call` rebuilds the call and returns its arrays and a `Result`.
"""

import contextvars
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import is_too_wide
from jarp_eqx._core._guard import Guard
from jarp_eqx._core._metadata import can_change, detach, fingerprint, is_trackable
from jarp_eqx._core._skeleton import Skeleton, anchors, getter, node_data, split
from jarp_eqx._internals import is_staging
from jarp_eqx._options import option

MAX_PROGRAMS = 2048

Call = tuple[Callable[..., Any], tuple[object, ...], dict[str, object]]


@jax.tree_util.register_static
class Result:
    """What a function returned, less its arrays. Having no leaves, it passes jit.

    JAX keeps it with the trace. So metadata that came from the arguments is noted by
    its position there, and each call gets its own objects back.
    """

    def __init__(self, skeleton: Skeleton, given: Sequence[object]) -> None:
        positions = {id(value): i for i, value in enumerate(given)}
        self._own = [detach(v) for v in skeleton.metadata if id(v) not in positions]
        self._treedef, self._roles = skeleton.treedef, skeleton.roles
        own = iter(range(len(given), len(given) + len(self._own)))
        self._pick = getter(
            [
                positions[id(v)] if id(v) in positions else next(own)
                for v in skeleton.metadata
            ]
        )

    def fill(self, arrays: Sequence[Array], given: Sequence[object]) -> PyTree:
        roles = self._roles
        if not roles.has_metadata:
            return self._treedef.unflatten(arrays)
        own = map(detach, self._own) if roles.has_containers else self._own
        metadata = self._pick((*given, *own))
        return self._treedef.unflatten(roles.interleave((*arrays, *metadata)))


Output = tuple[list[Array], Result]


class Program:
    """All that is remembered about the calls that have the same skeleton.

    It holds none of their metadata leaves, so it keeps no function alive, and a new
    trace sees the objects of the call that caused it.
    """

    def __init__(self, skeleton: Skeleton, compiled: Any) -> None:
        self.treedef, self.roles = skeleton.treedef, skeleton.roles
        self.compiled = compiled  # for `run`, a function from the arrays to an `Output`
        self.guard: Guard | None = None  # finds this program without a key
        self.has_fallback = False  # whether a part of it ran in Python while tracing
        self.failures: Any = None  # see `_fallback._failure`
        self.watchers: list[weakref.ref[Any]] = []
        # The first call's tree holds these too, and its owner may change them.
        self.shared = [
            (data, fingerprint(data))
            for data in node_data(skeleton.treedef)
            if can_change(data)
        ]

    def is_stale(self) -> bool:
        return any(fingerprint(data) != key for data, key in self.shared)

    def run(
        self, arrays: Sequence[object], metadata: Sequence[object], has_numpy: bool
    ) -> PyTree:
        if has_numpy:
            arrays = own_copies(arrays)
        token = in_progress.set((self, metadata))
        try:
            results, result = self.compiled(*arrays)
        finally:
            in_progress.reset(token)
        if self.has_fallback:
            note_fallback()
        return result.fill(results, metadata)


def own_copies(arrays: Sequence[Any]) -> Sequence[Any]:
    """Copy NumPy's arrays: JAX reads them after a call has returned to their owner."""
    if is_staging():  # they are constants, which JAX tells apart by id
        return arrays
    # JAX copies what it has to narrow.
    return [
        x.copy() if isinstance(x, np.ndarray) and not is_too_wide(x.dtype) else x
        for x in arrays
    ]


# The innermost program that is running, and the metadata of its call.
in_progress: contextvars.ContextVar[tuple[Program, Sequence[object]]]
in_progress = contextvars.ContextVar("jarp_eqx.call")


def rebuild_call(arrays: Sequence[object]) -> Call:
    """The call in progress, with these arrays in it."""
    program, metadata = in_progress.get()
    return Skeleton(program.treedef, program.roles, metadata).fill(arrays)


def run_call(*arrays: object) -> Output:
    """What JAX traces."""
    fn, args, kwargs = rebuild_call(arrays)
    results, skeleton = split(fn(*args, **kwargs))
    return results, Result(skeleton, in_progress.get()[1])


def note_fallback() -> None:
    """Record that the program now being traced has a Python fallback built in."""
    if call := in_progress.get(None):
        call[0].has_fallback, call[0].guard = True, None


programs: dict[Hashable, Program] = {}


def find_program(
    skeleton: Skeleton,
    kind: Hashable,
    build: Callable[[], object],
    only_for: Sequence[object] = (),
) -> Program:
    """Find the program for a skeleton, or make one around `build()`.

    Args:
        skeleton: The call, less its arrays.
        kind: Tells apart the programs that different transforms make of one call.
        build: Makes `Program.compiled`, which must not refer to the call.
        only_for: More objects that the program is tied to, as it is to the anchors
            in the skeleton: it is dropped when one of them dies.
    """
    key = kind, skeleton.key(), *map(id, only_for)

    def program_at(key: Hashable) -> Program:
        if (known := programs.get(key)) is not None:
            if not (known.shared and known.is_stale()):
                return known
            programs.pop(key, None)
        return _store(key, skeleton, build(), only_for)

    program = program_at(key)
    if program.has_fallback and option("fallback") == "raise":
        program = program_at((key, "raise"))  # traced anew, so that the fallback raises
        program.has_fallback = True  # no guard may pick it in another mode
    return program


def bound_methods(callbacks: Iterable[object]) -> list[object]:
    """As in JAX, each `obj.method` is a new callback, since `obj` may have changed."""
    return [fn for fn in callbacks if type(fn) is types.MethodType]


def _store(
    key: Hashable,
    skeleton: Skeleton,
    compiled: object,
    only_for: Sequence[object],
) -> Program:
    program = Program(skeleton, compiled)
    if not is_trackable(tuple(skeleton.metadata)):
        return program  # a change to such metadata could not be noticed

    def drop(_: object, programs: dict[Hashable, Program] = programs) -> None:
        if dropped := programs.pop(key, None):  # bound early, to work at shutdown
            dropped.guard = None  # it knows the dead object by an id

    watched = [*(a for leaf in skeleton.metadata for a in anchors(leaf)), *only_for]
    program.watchers = [weakref.ref(anchor, drop) for anchor in watched]
    if len(programs) >= MAX_PROGRAMS:
        for oldest in list(programs)[: MAX_PROGRAMS // 8]:
            programs.pop(oldest, None)
    return programs.setdefault(key, program)
