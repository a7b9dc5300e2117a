"""The host's side of checkpoints: the open blocks of each thread."""

import contextlib
import itertools
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.core
import numpy as np
from jaxtyping import ArrayLike, PyTree

from jarp_eqx._tracing import checkpoint_mode, is_in
from jarp_eqx.trace._injector import Injector
from jarp_eqx.trace._site import Site, wrap_key


class Call(NamedTuple):
    """What a checkpoint in a program asks of the host."""

    site: Site
    slot: int
    answers: bool  # whether `inject` blocks may replace the value
    records: bool  # whether `collect` blocks get it


class Collector:
    """The values of one `collect` block."""

    def __init__(self, collection: Hashable) -> None:
        self.collection = collection
        self.values: dict[Hashable, list[PyTree]] = {}
        self.pending: list[tuple[Site, PyTree[np.ndarray]]] = []

    def flush(self) -> None:
        """Build the trees, which needs JAX and so cannot be done in its callback."""
        pending, self.pending = self.pending, []
        for site, arrays in pending:
            with jax.core.eval_context():
                leaves = list(map(wrap_key, arrays, site.types))
            self.values.setdefault(site.key, []).append(site.skeleton.fill(leaves))


# The open blocks of each thread that has any, outermost first.
_slots: dict[int, list[Collector | Injector]] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def listening(listener: Collector | Injector) -> Iterator[None]:
    """Let a block see the checkpoints that this thread runs."""
    outer = checkpoint_mode.value
    slot = outer.slot
    if slot is None:
        with _lock:
            slot = next(i for i in itertools.count() if i not in _slots)
            _slots[slot] = []
    else:
        jax.effects_barrier()  # programs that are still running are not its business
    _slots[slot].append(listener)
    injects = outer.injects or isinstance(listener, Injector)
    try:
        with checkpoint_mode(outer._replace(slot=slot, injects=injects)):
            yield
    finally:
        try:
            jax.effects_barrier()
        finally:
            _slots[slot].remove(listener)
            if outer.slot is None:
                del _slots[slot]


def wanted_by_host(slot: int | None, key: Hashable, collection: Hashable) -> bool:
    """Whether an `inject` block on the host has values for this checkpoint."""
    listeners = () if slot is None else _slots.get(slot, ())
    return any(
        isinstance(i, Injector) and i.watch.wants(key, collection) for i in listeners
    )


def visit(call: Call, arrays: Sequence[ArrayLike]) -> Sequence[ArrayLike] | None:
    """Handle one encounter of a checkpoint, and give its replacement if it has one."""
    site, listeners, replacement = call.site, list(_slots.get(call.slot, ())), None
    for listener in listeners if call.answers else ():
        if isinstance(listener, Injector):
            try:
                replacement = listener.next_for(site) or replacement
            except (TypeError, ValueError) as error:
                # Raised here it would break JAX's stream of effects; the block does it.
                listener.error = listener.error or error
    for listener in listeners if call.records else ():
        if isinstance(listener, Collector) and is_in(
            site.collection, listener.collection
        ):
            listener.pending.append((site, list(map(np.array, replacement or arrays))))
    return replacement


def settle(slot: int) -> None:
    """After an eager checkpoint, show its value or its error at once."""
    for listener in _slots.get(slot, ()):
        if isinstance(listener, Collector):
            listener.flush()
        else:
            listener.raise_error()
