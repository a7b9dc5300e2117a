"""`derived`: a property that is computed once for an object's present values."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar, overload

import jax
import jax.core
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._core._arrays import has_tracers, is_deleted
from jarp_eqx._core._contexts import Mode, checkpoint_mode, overrides
from jarp_eqx._core._skeleton import split
from jarp_eqx._internals import is_of_current_trace

_T = TypeVar("_T")

# Hashing more takes longer than a cheap property does.
_MAX_HASHED_BYTES = 2**16


class _Known(NamedTuple):
    """A value, and what the object held when it was computed."""

    arrays: Sequence[object]
    metadata: Sequence[object]  # the key holds while these live
    key: Hashable
    value: Any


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
    state = object.__getstate__(instance)
    return dict(state) if isinstance(state, _State) else state


def forget(module: object) -> None:
    """Let go of the old arrays and values at once, and not at the next read."""
    if isinstance(state := vars(module), _State):
        state.known.clear()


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
        arrays, skeleton = split(instance)
        is_watched = checkpoint_mode.value != Mode() or overrides.value
        if is_watched or any(isinstance(x, jax.Ref) for x in skeleton.metadata):
            return self.fget(instance)  # the value depends on more than we can see
        # A NumPy array may have been changed in place, which only its contents show.
        on_host = [x for x in arrays if isinstance(x, np.ndarray)]
        if sum(x.nbytes for x in on_host) > _MAX_HASHED_BYTES:
            return self.fget(instance)
        contents = (hash(x.tobytes()) for x in on_host)
        key = skeleton.key(), *contents
        known = _known(instance).get(self)
        if (
            known is not None
            and known.key == key
            and all(map(operator.is_, known.arrays, arrays))
            and not any(map(is_deleted, jax.tree.leaves(known.value)))
        ):
            return known.value
        if has_tracers(arrays):
            value = self.fget(instance)
            if not any(map(is_of_current_trace, arrays)):
                return value  # it belongs to an inner trace, which ends first
        else:
            try:
                with jax.core.eval_context():  # a concrete object has concrete values
                    value = self.fget(instance)
                is_traced = has_tracers(value)
            except jax.errors.UnexpectedTracerError:
                value, is_traced = None, True
            if is_traced:  # unless a function in it closes over a tracer
                return self.fget(instance)
        _known(instance)[self] = _Known(arrays, skeleton.metadata, key, value)
        return value

    def __set__(self, instance: object, value: NoReturn) -> NoReturn:
        raise AttributeError(
            f"{self._name(instance)} is derived, and so read-only. Change the fields "
            "that it is computed from."
        )

    def _name(self, instance: object) -> str:
        return f"{type(instance).__name__}.{self.fget.__name__}"
