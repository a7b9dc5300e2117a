"""A cache keyed on a call's skeleton, whose entries die with the functions in it."""

import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from jarp_eqx.tree._metadata import is_trackable
from jarp_eqx.tree._skeleton import Skeleton, needs_node_key, node_key

_T = TypeVar("_T")

MAX_ENTRIES = 2048


def bound_methods(leaves: Iterable[Any]) -> list[Any]:
    """As in JAX, each `obj.method` is a new callback, since `obj` may have changed."""
    return [leaf for leaf in leaves if type(leaf) is types.MethodType]


class Cache(Generic[_T]):
    """Bounded and thread-safe. A value must hold its skeleton only `weakened`."""

    def __init__(self) -> None:
        # For each key: its values by node key, and the references that watch anchors.
        self._entries: dict[Hashable, tuple[dict[Hashable, _T], list[Any]]] = {}
        self._lock = threading.RLock()

    def get(
        self,
        skeleton: Skeleton,
        tag: Hashable,
        build: Callable[[Skeleton], _T],
        methods: Sequence[Any] = (),
    ) -> _T:
        """Find or build a value, for these very `methods` objects if any are given."""
        key = tag, skeleton.key(), *map(id, methods)
        if (entry := self._entries.get(key)) is not None:
            # Most trees need no node key, and it takes a walk to compute.
            value = entry[0].get(None) or entry[0].get(node_key(skeleton.treedef))
            if value is not None:
                return value
        value = build(skeleton)
        if not is_trackable(skeleton.metadata()):
            return value  # a change to such metadata could not be noticed
        treedef = skeleton.treedef
        variant = node_key(treedef) if needs_node_key(treedef) else None
        return self._store(key, variant, value, [*skeleton.anchors(), *methods])

    def _store(
        self, key: Hashable, variant: Hashable, value: _T, anchors: list[Any]
    ) -> _T:
        owner = weakref.ref(self)

        def evict(_: Any) -> None:  # runs in the garbage collector, so takes no lock
            if (cache := owner()) is not None:
                cache._entries.pop(key, None)

        watchers = [weakref.ref(anchor, evict) for anchor in anchors]
        with self._lock:
            values, _ = self._entries.setdefault(key, ({}, watchers))
            if len(self._entries) > MAX_ENTRIES:
                for oldest in list(self._entries)[: MAX_ENTRIES // 8]:
                    self._entries.pop(oldest, None)
            return values.setdefault(variant, value)

    def clear(self) -> None:
        self._entries.clear()
