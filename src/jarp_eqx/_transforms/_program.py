"""The one cache, which holds what a transform keeps for calls of the same form.

A call is split into arrays and a `Skeleton`. `find_program` gives the `Program` for
that skeleton. A traced function returns its arrays and a `Result`.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._options import option
from jarp_eqx._partition._arrays import as_plain_numpy
from jarp_eqx._partition._guard import Guard
from jarp_eqx._partition._metadata import can_change, detach, fingerprint, is_trackable
from jarp_eqx._partition._skeleton import Skeleton, anchors, getter, node_data
from jarp_eqx._transforms._tracer_text import refuse_tracer_text

MAX_PROGRAMS = 2048


@jax.tree_util.register_static
class Result:
    """The skeleton of what a function returned, in a form that JAX keeps with a trace.

    Metadata that came from the arguments is stored as its position among theirs. So
    each call gets its own objects back, and the trace keeps none of them alive.
    """

    def __init__(self, skeleton: Skeleton, given: Sequence[object]) -> None:
        positions = {id(value): i for i, value in enumerate(given)}
        made = [value for value in skeleton.metadata if id(value) not in positions]
        refuse_tracer_text(made, skeleton.treedef)
        positions |= {id(value): i for i, value in enumerate(made, len(given))}
        self._pick = getter([positions[id(value)] for value in skeleton.metadata])
        self._made = list(map(detach, made))
        self._treedef, self._roles = skeleton.treedef, skeleton.roles

    def skeleton(self, given: Sequence[object]) -> Skeleton:
        """The skeleton for a call whose arguments hold this metadata."""
        made = map(detach, self._made) if self._roles.has_containers else self._made
        return Skeleton(self._treedef, self._roles, self._pick((*given, *made)))

    def fill(self, arrays: Sequence[object], given: Sequence[object]) -> PyTree:
        if not self._roles.has_metadata:  # the usual case, in every warm call
            return self._treedef.unflatten(arrays)
        return self.skeleton(given).fill(arrays)


def own_copies(arrays: Iterable[Any]) -> list[Any]:
    """Copy NumPy's arrays, which JAX may read after their owner has refilled them.

    An eager call returns before it has run, and an outer jit reads its constants only
    when it is compiled.
    """
    return [_own_copy(x) if isinstance(x, np.ndarray) else x for x in arrays]


def _own_copy(array: np.ndarray) -> np.ndarray:
    return array.copy() if array.dtype.isnative else as_plain_numpy(array)


def forbids_fallback() -> bool:
    """Part of each key: a program traced with fallbacks allowed may contain one."""
    return option("fallback") == "raise"


class Program:
    """All that is remembered about the calls that have the same skeleton.

    It holds none of their metadata leaves, so it keeps no function alive.

    Attributes:
        compiled: What the transform made for these calls.
        guard: Recognises such a call, and saves computing its key.
        failures: Why tracing failed, if it ever did. See `failure_of`.
        watchers: Weak references that drop the program when their object dies.
        shared: The mutable data in the first call's nodes, which the program's key
            and traces still refer to, with its fingerprint at that time.
    """

    def __init__(self, skeleton: Skeleton, compiled: Any) -> None:
        self.compiled = compiled
        self.forbids_fallback = forbids_fallback()
        self.guard: Guard | None = None
        self.failures: jax.stages.Wrapped | None = None
        self.watchers: list[weakref.ref[Any]] = []
        self.shared = [
            (data, fingerprint(data))
            for data in node_data(skeleton.treedef)
            if can_change(data)
        ]

    def is_stale(self) -> bool:
        """Whether the owner of the first call's tree has changed it since."""
        return any(fingerprint(data) != key for data, key in self.shared)


programs: dict[Hashable, Program] = {}


def find_program(
    skeleton: Skeleton,
    kind: Hashable,
    build: Callable[[], object],
    only_for: Sequence[object] = (),
) -> Program:
    """Find the program for a skeleton, or make one around `build()`.

    Args:
        skeleton: The call without its arrays.
        kind: Tells apart the programs that different transforms make of one call.
        build: Makes `Program.compiled`, which must not refer to the call.
        only_for: More objects that the program is tied to, by identity. It is dropped
            when one of them dies, as it is when a function in the skeleton does.
    """
    key = kind, skeleton.key(), forbids_fallback(), *map(id, only_for)
    if (known := programs.get(key)) is not None:
        if not (known.shared and known.is_stale()):
            return known
        programs.pop(key, None)
    program = Program(skeleton, build())
    can_watch = all(type(value).__weakrefoffset__ for value in only_for)
    if not (can_watch and is_trackable(tuple(skeleton.metadata))):
        return program  # it is not stored, since a change could not be noticed

    # The default argument keeps `programs` within reach while Python shuts down.
    def drop(_: object, programs: dict[Hashable, Program] = programs) -> None:
        if dropped := programs.pop(key, None):
            dropped.guard = None  # a new object may get the dead one's id

    watched = [*(a for leaf in skeleton.metadata for a in anchors(leaf)), *only_for]
    program.watchers = [weakref.ref(anchor, drop) for anchor in watched]
    if len(programs) >= MAX_PROGRAMS:
        for oldest in list(programs)[: MAX_PROGRAMS // 8]:
            programs.pop(oldest, None)
    return programs.setdefault(key, program)
