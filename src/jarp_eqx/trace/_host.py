"""The host's side of checkpoints: the open blocks of each thread."""

import contextlib
import itertools
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from jarp_eqx._tracing import checkpoint_mode
from jarp_eqx.trace._injector import Injector
from jarp_eqx.trace._site import Site, wrap_key


class Collector:
    def __init__(self, collection: Hashable) -> None:
        self.collection = collection
        self.values: dict[Any, list[Any]] = {}
        self.pending: list[tuple[Site, Sequence[Any]]] = []

    def flush(self) -> None:
        """Build the trees, which needs JAX and so cannot be done in its callback."""
        pending, self.pending = self.pending, []
        for site, arrays in pending:
            with jax.core.eval_context():
                leaves = list(map(wrap_key, arrays, site.types))
            self.values.setdefault(site.key, []).append(site.skeleton.fill(leaves))


# The open blocks of each thread that has any, outermost first.
_slots: dict[int | None, list[Collector | Injector]] = {}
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


def visit(slot: int | None, site: Site, arrays: Sequence[Any]) -> Sequence[Any] | None:
    """Handle one encounter of a checkpoint, and give its replacement if it has one."""
    listeners, replacement = list(_slots.get(slot, ())), None
    for listener in listeners:
        if isinstance(listener, Injector):
            try:
                replacement = listener.next_for(site) or replacement
            except (TypeError, ValueError) as error:
                # Raised here it would break JAX's stream of effects; the block does it.
                listener.error = listener.error or error
    for listener in listeners:
        if isinstance(listener, Collector) and site.is_in(listener.collection):
            listener.pending.append((site, list(map(np.array, replacement or arrays))))
    return replacement


def settle(slot: int | None) -> None:
    """After an eager checkpoint, show its value or its error at once."""
    for listener in _slots.get(slot, ()):
        if isinstance(listener, Collector):
            listener.flush()
        else:
            listener.raise_error()
