"""`derived`: a property that is computed once for an object's present values."""

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar, overload

import jax
import jax.core
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._tracing import current_trace
from jarp_eqx.tree._skeleton import split

_T = TypeVar("_T")


class _Known(NamedTuple):
    """A value, and what the object held when it was computed."""

    arrays: Sequence[object]
    metadata: Sequence[object]  # the key holds while these live
    key: Hashable
    value: Any


# By the object's id. In its `__dict__`, a value would change its treedef and pickles.
_known: dict[int, dict[object, _Known]] = {}


def forget(module: object) -> None:
    """Let go of the old arrays and values at once, and not at the next read."""
    _known.get(id(module), {}).clear()


def _traces(leaves: Sequence[Any]) -> list[jax.core.Trace]:
    return [x._trace for x in leaves if isinstance(x, jax.core.Tracer)]


def _is_deleted(leaf: object) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and leaf.is_deleted()  # pyright: ignore[reportAttributeAccessIssue]


class derived(Generic[_T]):
    """A read-only property that is computed once for an object's present values.

    It is no leaf, and no part of the structure, equality or pickles. So it is right
    after `replace`, after assignment and under every transform, gradients included.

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

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> _T: ...
    def __get__(self, instance: PyTree, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if not jax.tree_util.is_tree_node(type(instance)):
            raise TypeError(
                f"{self._name(instance)} is derived, which needs a PyTree to see its "
                "changes. Derive the class from jarp.Module, or use @jarp.define."
            )
        arrays, skeleton = split(instance)
        # A NumPy array may have been changed in place.
        contents = (hash(x.tobytes()) for x in arrays if isinstance(x, np.ndarray))
        key = skeleton.key(), *contents
        known = _known.get(id(instance), {}).get(self)
        if (
            known is not None
            and known.key == key
            and all(map(operator.is_, known.arrays, arrays))
            and not any(map(_is_deleted, jax.tree.leaves(known.value)))
        ):
            return known.value
        value, may_keep = self._compute(instance, _traces(arrays))
        if may_keep:
            if id(instance) not in _known:
                weakref.finalize(instance, _known.pop, id(instance), None)
            entry = _Known(arrays, skeleton.metadata, key, value)
            _known.setdefault(id(instance), {})[self] = entry
        return value

    def _compute(
        self, instance: PyTree, traces: list[jax.core.Trace]
    ) -> tuple[_T, bool]:
        """The value, and whether it is valid for as long as the object is."""
        if traces:  # but not if a loop body or another inner trace is reading it
            return self.fget(instance), any(t is current_trace() for t in traces)
        with jax.ensure_compile_time_eval():  # a concrete object has concrete values
            value = self.fget(instance)
        return value, not _traces(jax.tree.leaves(value))

    def __set__(self, instance: object, value: NoReturn) -> NoReturn:
        raise AttributeError(
            f"{self._name(instance)} is derived, and so read-only. Change the fields "
            "that it is computed from."
        )

    def _name(self, instance: object) -> str:
        return f"{type(instance).__name__}.{self.fget.__name__}"
