"""The host's side of checkpoints: the open blocks of each thread.

An "encounter" is one run of a checkpoint: one step of a loop, or one element of a vmap.
"""

import contextlib
import itertools
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.core
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jarp_eqx.trace._contexts import Request, checkpoint_mode, is_in
from jarp_eqx.trace._errors import listed
from jarp_eqx.trace._values import CheckpointInfo, Replacement, wrap_key

HostTool = Literal["inject", "collect"]


class HostCall(NamedTuple):
    """What a checkpoint in a program asks of the host."""

    info: CheckpointInfo
    tool: HostTool
    slot: int | None
    batch: tuple[int, ...] = ()  # the `vmap` axes in front of each array


class Injector:
    """The values of one `inject` block, and how many of them have been used."""

    def __init__(
        self, collection: Hashable, values: Mapping[Hashable, Sequence[PyTree]]
    ) -> None:
        self.request = Request.new("inject", collection, values)
        self._values = {
            key: list(map(Replacement, items)) for key, items in values.items()
        }
        self._counts = dict.fromkeys(values, 0)
        self.error: Exception | None = None

    def has_more(self, key: Hashable) -> bool:
        return self._counts[key] < len(self._values[key])

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

    def require_all_used(self) -> None:
        """Raise for a key that was never met, or met less often than it has values."""
        if never_met := [key for key, count in self._counts.items() if count == 0]:
            raise ValueError(
                f"inject: no checkpoint in collection {self.request.collection!r} had "
                f"the key {listed(never_met)}. To see the keys that a call meets, run "
                "it inside trace.collect(...)."
            )
        for key, values in self._values.items():
            if self.has_more(key):
                raise ValueError(
                    f"inject: only {self._counts[key]} of the {len(values)} values for "
                    f"{key!r} were used. Give at most one for each time that it is met."
                )

    def peek(self, key: Hashable, collection: Hashable) -> Replacement | None:
        """The value that the next encounter of a checkpoint gets, if there is one."""
        is_due = self.request.wants(key, collection) and self.has_more(key)
        return self._values[key][self._counts[key]] if is_due else None

    def next_for(
        self, info: CheckpointInfo, is_used: bool = True
    ) -> list[Array] | None:
        """Count an encounter, and return its new arrays if there are any.

        Args:
            info: The checkpoint.
            is_used: False if an inner block has already replaced this encounter.
        """
        if not self.request.wants(info.key, info.collection):
            return None
        given, index = self.peek(info.key, info.collection), self._counts[info.key]
        self._counts[info.key] += 1
        if given is None or not is_used:
            return None
        return given.arrays_for(info, f"inject: values[{info.key!r}][{index}]")


class Collector:
    """The values of one `collect` block."""

    def __init__(self, collection: Hashable) -> None:
        self.collection = collection
        self.values: dict[Hashable, list[PyTree]] = {}
        self._was_given_a_key = False
        self._pending: list[tuple[CheckpointInfo, PyTree[np.ndarray]]] = []

    def see(self, info: CheckpointInfo, arrays: Sequence[ArrayLike]) -> None:
        if is_in(info.collection, self.collection):
            self._pending.append((info, list(map(np.array, arrays))))
        elif self.collection is not None and info.key == self.collection:
            self._was_given_a_key = True

    def require_a_collection(self) -> None:
        """Raise if nothing was recorded because the block was given a key."""
        if self._was_given_a_key and not self.values:
            name = repr(self.collection)
            raise ValueError(
                f"collect({name}) recorded nothing: {name} is the key of a checkpoint, "
                f"and collect takes a collection. Write collect() and read [{name}] "
                f"from it, or use trace.capture(f, {name})."
            )

    def flush(self) -> None:
        """Build the trees, which needs JAX and so cannot be done in its callback."""
        pending, self._pending = self._pending, []
        for info, arrays in pending:
            with jax.core.eval_context():
                leaves = list(map(wrap_key, arrays, info.types))
            self.values.setdefault(info.key, []).append(info.skeleton.fill(leaves))


# The open blocks of each thread that has any, outermost first. A callback may run in
# another thread, so the program carries the index of its slot. Indices are reused, so
# that later blocks reuse the programs too.
_slots: dict[int | None, list[Collector | Injector]] = {}
_slots_lock = threading.Lock()


@contextlib.contextmanager
def listening(listener: Collector | Injector) -> Iterator[None]:
    """Let a block see the checkpoints that this thread runs."""
    outer = checkpoint_mode.value
    slot = outer.slot
    if slot is None:
        with _slots_lock:
            slot = next(i for i in itertools.count() if i not in _slots)
            _slots[slot] = []
    else:
        jax.effects_barrier()  # the new block must not see calls that began earlier
    _slots[slot].append(listener)
    mode = outer._replace(
        in_block=True,
        slot=slot,
        injects=outer.injects or isinstance(listener, Injector),
        collects=outer.collects or isinstance(listener, Collector),
    )
    try:
        with checkpoint_mode(mode):
            yield
    finally:
        try:
            jax.effects_barrier()
        finally:
            _slots[slot].remove(listener)
            if outer.slot is None:
                del _slots[slot]


def injectors(slot: int | None) -> list[Injector]:
    """The `inject` blocks that are open on the host, innermost first."""
    blocks = reversed(_slots.get(slot, ()))
    return [block for block in blocks if isinstance(block, Injector)]


def record(call: HostCall, arrays: Sequence[ArrayLike]) -> None:
    """Show one encounter of a checkpoint to the `collect` blocks."""
    for block in list(_slots.get(call.slot, ())):
        if isinstance(block, Collector):
            block.see(call.info, arrays)


def next_replacement(call: HostCall) -> Sequence[ArrayLike] | None:
    """Count one encounter in the `inject` blocks, and give its new arrays if any."""
    replacement = None
    for injector in injectors(call.slot):
        try:
            given = injector.next_for(call.info, is_used=replacement is None)
        except (TypeError, ValueError) as error:
            # An error in a callback breaks the later ordered effects of the thread, so
            # the block raises this one when it ends.
            injector.error = injector.error or error
        else:
            replacement = replacement if given is None else given
    return replacement


def report_at_once(slot: int | None) -> None:
    """After an eager checkpoint, show its value or its error at once."""
    for listener in _slots.get(slot, ()):
        if isinstance(listener, Collector):
            listener.flush()
        else:
            listener.raise_error()
