"""`derived`: a property that is computed once for an object's present values."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar, overload

import equinox as eqx
import jax
import jax.core
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._classes._storage import MutableBox
from jarp_eqx._internals import is_of_current_trace
from jarp_eqx._partition._arrays import flatten, has_tracers, is_deleted
from jarp_eqx._partition._metadata import (
    contents,
    has_parts,
    has_same_items,
    is_trackable,
)
from jarp_eqx._partition._optree import SORTED_DICTS
from jarp_eqx._partition._skeleton import module_fields, split_leaves

_T = TypeVar("_T")

# Hashing more takes longer than a cheap property does.
_MAX_HASHED_BYTES = 2**16
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_device",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)

# Each tells whether a tool is at work that must see, or may change, every computation.
# The layers add theirs here, since the core imports none of them.
watchers: list[Callable[[], bool]] = []


class _Snapshot:
    """What a tree held at one time, so that any change to it can be noticed.

    Attributes:
        is_complete: Whether every change would show. One to a `jax.Ref`, an iterator or
            an unhashable object would not.
    """

    def __init__(self, tree: PyTree, max_bytes: float = math.inf) -> None:
        # The key contains id()s, so the skeleton keeps those objects alive.
        # That key ignores the order of dicts, and fields with `compare=False`.
        self.held: list[object] = []
        self.arrays, self.skeleton = split_leaves(*flatten(tree, self._note))
        self.held += self.arrays
        metadata = self.skeleton.metadata
        on_host = [x for x in self.arrays if isinstance(x, np.ndarray)]
        self.is_complete = (
            sum(x.nbytes for x in on_host) <= max_bytes
            and is_trackable(metadata)
            and not any(isinstance(x, jax.Ref | Iterator) for x in metadata)
            and not any(map(is_deleted, self.arrays))
        )
        if self.is_complete:
            # A NumPy array can be changed in place, which only its contents show.
            digests = [(x.shape, hash(x.tobytes())) for x in on_host]
            self.key = self.skeleton.key(), digests

    def _note(self, node: Any) -> bool:
        cls = type(node)
        if cls in SORTED_DICTS:
            self.held += node
        elif eqx.Module in cls.__mro__:  # far quicker than `isinstance` on an ABC
            for name, value in vars(node).items():
                if type(value) is MutableBox:
                    self.held += value.contents
                elif module_fields(cls).get(name) and has_parts(type(value)):
                    self.held += contents(value)
        elif not jax.tree_util.is_tree_node(cls) and has_parts(cls):
            self.held += contents(node)
        return False

    def matches(self, other: "_Snapshot") -> bool:
        return (
            self.is_complete
            and other.is_complete
            and self.key == other.key
            and has_same_items(self.held, other.held)
        )


class _Known(NamedTuple):
    """A value, with all that it depends on and what it held when it was computed."""

    value: Any
    contents: _Snapshot
    source: _Snapshot
    settings: tuple[object, ...]


def _settings() -> tuple[object, ...]:
    """The options of JAX that change what a computation gives."""
    return tuple(getattr(jax.config, name) for name in _SETTINGS)


class _State(dict[str, object]):
    """An object's `__dict__`, with room beside its items for derived values.

    One more item would change a module's treedef. And a table elsewhere would keep
    the object alive for ever, if a value refers back to it.
    """

    __slots__ = ("known",)
    known: dict[object, _Known]


def _known(instance: object) -> dict[object, _Known]:
    if not isinstance(state := vars(instance), _State):
        state = _State(state)
        state.known = {}
        object.__setattr__(instance, "__dict__", state)
    return state.known


def _plain_state(instance: object) -> object:
    """The `__getstate__` that keeps derived values out of pickles and copies."""
    state = object.__getstate__(instance)
    return dict(state) if isinstance(state, _State) else state


def forget(module: object) -> None:
    """Let go of the old arrays and values at once, and not at the next read."""
    if isinstance(state := vars(module), _State):
        state.known.clear()


class derived(Generic[_T]):
    """A read-only property that is computed once, and again when the object changes.

    The value is no leaf, and no part of the object's structure, equality or pickles. So
    it is right after `replace`, after assignment and under every transform, and
    gradients flow through it to the fields.

    Examples:
        >>> class Rod(jarp.Module):
        ...     lengths: Float[Array, " n"] = jarp.array()
        ...     density: Float[Array, ""] = jarp.array()
        ...
        ...     @jarp.derived
        ...     def mass(self):
        ...         return self.density * self.lengths.sum()
        >>> rod = Rod([1, 2], density=1)
        >>> print(rod.mass, jarp.replace(rod, density=5).mass)
        3.0 15.0
    """

    def __init__(self, fget: Callable[[Any], _T], /) -> None:
        self.fget = fget
        self.__doc__ = fget.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        if owner.__getstate__ is object.__getstate__:
            owner.__getstate__ = _plain_state  # pyright: ignore[reportAttributeAccessIssue]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> _T: ...
    def __get__(self, instance: PyTree, owner: type | None = None) -> Any:
        if instance is None:
            return self
        cls = type(instance)
        if not (jax.tree_util.is_tree_node(cls) and cls.__dictoffset__):
            raise TypeError(
                f"{self._name(instance)} is derived, which needs a PyTree class, to "
                "see its changes. Derive the class from jarp.Module, or use "
                "@jarp.define."
            )
        source = _Snapshot(instance, _MAX_HASHED_BYTES)
        is_watched = any(is_watching() for is_watching in watchers)
        if is_watched or not source.is_complete:
            return self.fget(instance)  # the value depends on more than we can see
        known = _known(instance).get(self)
        if (
            known is not None
            and known.source.matches(source)
            and known.settings == _settings()
            and known.contents.matches(_Snapshot(known.value))
        ):
            return known.value
        value, may_keep = self._compute(instance, source.arrays)
        if may_keep:
            known = _Known(value, _Snapshot(value), source, _settings())
            _known(instance)[self] = known
        return value

    def _compute(self, instance: object, arrays: list[Any]) -> tuple[_T, bool]:
        """Give the value, and whether it stays valid for as long as the object."""
        if has_tracers(arrays):
            # A value that belongs to an inner trace dies before the object does.
            return self.fget(instance), any(map(is_of_current_trace, arrays))
        # A concrete object has a concrete value even under jit, unless it holds a
        # function that closes over a tracer.
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            with jax.core.eval_context():
                value = self.fget(instance)
            if not has_tracers(value):
                return value, True
        return self.fget(instance), False

    def __set__(self, instance: object, value: NoReturn) -> NoReturn:
        raise AttributeError(
            f"{self._name(instance)} is derived, and so read-only. Change the fields "
            "that it is computed from."
        )

    def _name(self, instance: object) -> str:
        return f"{type(instance).__name__}.{self.fget.__name__}"
