"""`partition` and `combine`."""

import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from jarp_eqx._text import short
from jarp_eqx.tree._bridge import Flat, flatten_in_order
from jarp_eqx.tree._data import PyTreeDef
from jarp_eqx.tree._metadata import is_trackable
from jarp_eqx.tree._pickling import picklable
from jarp_eqx.tree._skeleton import Skeleton, split_leaves


class Hole(enum.Enum):
    """Where an array was. Pickles name this class and `load`: keep them here."""

    ARRAY = 0


class Static:
    """The hashable half of a partition: everything but the arrays.

    Its skeleton has optree's spec, which restores the order of dicts. Equality and
    other trees are judged by JAX's `treedef`, which ignores that order.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        treedef: PyTreeDef | None,
        dict_keys: Sequence[Hashable],
    ) -> None:
        self.skeleton = skeleton.snapshot()
        self._treedef = treedef
        self.dict_keys = tuple(dict_keys)

    @functools.cached_property
    def num_arrays(self) -> int:
        return sum(self.skeleton.roles.is_array)

    @functools.cached_property
    def treedef(self) -> PyTreeDef:
        if self._treedef is not None:
            return self._treedef
        return jax.tree.structure(self.skeleton.fill([Hole.ARRAY] * self.num_arrays))

    @functools.cached_property
    def _key(self) -> Hashable:
        return Skeleton(self.treedef, self.skeleton.roles, self.skeleton.metadata).key()

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def for_jit(self) -> tuple[Hashable, ...]:
        """What `==` lets pass, but a compiled program could tell apart."""
        may_have_changed = not is_trackable(self.skeleton.metadata)
        return self.dict_keys, object() if may_have_changed else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __repr__(self) -> str:
        metadata = short(list(self.skeleton.metadata))
        return f"Static({self.num_arrays} arrays, metadata={metadata})"

    def __deepcopy__(self, memo: dict[int, object]) -> "Static":
        return self

    def __reduce__(self) -> tuple[Callable[[PyTree], "Static"], tuple[PyTree]]:
        # The tree itself is stored, since the format of a treedef is not ours to keep.
        leaves = self.skeleton.leaves([Hole.ARRAY] * self.num_arrays)
        return load, (self.skeleton.treedef.unflatten(map(picklable, leaves)),)


jax.tree_util.register_pytree_node(
    Static, lambda static: ((), (static, static.for_jit)), lambda data, _: data[0]
)


def load(template: PyTree) -> Static:
    holes = partition_with(template, lambda leaves: [x is Hole.ARRAY for x in leaves])
    return holes[1]


def partition_with(
    tree: PyTree, also: Callable[[list[Any]], Sequence[bool]] | None
) -> tuple[list[Any], Static]:
    """Partition, counting as arrays `also` the leaves that the function marks."""
    flat = flatten_in_order(tree)
    return partition_flat(tree, flat, also and also(flat.leaves))


def partition_flat(
    tree: PyTree, flat: Flat, also: Sequence[bool] | None
) -> tuple[list[Any], Static]:
    arrays, skeleton = split_leaves(flat.leaves, flat.spec, also)
    # A second flatten can wait, unless doing it later would run a user's constructor.
    can_wait = all(map(_unflattens_plainly, flat.node_types))
    treedef = None if can_wait else jax.tree.structure(tree)
    return arrays, Static(skeleton, treedef, flat.dict_keys)


@functools.lru_cache(maxsize=1024)
def _unflattens_plainly(cls: type) -> bool:
    return cls.__module__ == "builtins" or issubclass(cls, eqx.Module)


def partition(tree: PyTree, /) -> tuple[list[Any], Static]:
    """Separate a tree's arrays from everything else.

    Returns:
        The arrays, in JAX's leaf order; and the rest, as a hashable, picklable
            PyTree without leaves. Both pass through a plain `jax.jit`. Two rests that
            differ only in the order of a dict are equal, but compile apart so that each
            keeps its order. One with an unhashable leaf, other than a set or a
            dataclass, shares its compilation with no other.

    Examples:
        >>> arrays, static = jarp.tree.partition({"w": jnp.ones(2), "mode": "fit"})
        >>> arrays
        [Array([1., 1.], dtype=float32)]
        >>> jarp.tree.combine([2 * arrays[0]], static)
        {'w': Array([2., 2.], dtype=float32), 'mode': 'fit'}
    """
    return partition_with(tree, None)


def combine(arrays: Sequence[Any], static: Static, /) -> PyTree:
    """Rebuild the tree that [`partition`][jarp_eqx.tree.partition] took apart.

    Examples:
        >>> jarp.tree.combine(*jarp.tree.partition(("a", np.ones(1))))
        ('a', array([1.]))
    """
    if not isinstance(static, Static):
        raise TypeError(
            f"combine(arrays, static) got {short(static)} for `static`. "
            "Pass the two results of partition, in their order."
        )
    arrays = list(arrays)
    if len(arrays) != static.num_arrays:
        raise ValueError(
            f"combine expected {static.num_arrays} arrays, got {len(arrays)}. "
            "Pass one for each array that partition returned."
        )
    return static.skeleton.fill(arrays)
