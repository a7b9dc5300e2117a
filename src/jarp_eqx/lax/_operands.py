"""Which leaves `jax.lax` gets to trace.

It gets the arrays, and the Python numbers outside modules. A Python number in a module
is *held*: it is metadata, unless a loop's body changes it.
"""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from itertools import compress, islice
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from jarp_eqx._partition._arrays import NUMBERS, PyTreeDef, flatten
from jarp_eqx._partition._skeleton import TRACED_TYPES, roles_of, split_leaves
from jarp_eqx._paths._parts import leaf_paths
from jarp_eqx._transforms._signatures import call_leaves


def is_number(leaf: Any) -> bool:
    """Whether this is a Python number, or the symbolic length that stands for one."""
    if type(leaf) is float or type(leaf) is bool:
        return True
    if type(leaf) is int:  # one that is too wide, such as a hash, cannot be traced
        bits = 8 * jax.dtypes.canonicalize_dtype(int).itemsize
        return -(2 ** (bits - 1)) <= leaf < 2 ** (bits - 1)
    if isinstance(leaf, TRACED_TYPES):  # as `np.float64` is, though it is a float too
        return False
    return isinstance(leaf, NUMBERS) or jax.export.is_symbolic_dim(leaf)


def is_traceable(leaf: object) -> bool:
    return is_number(leaf) or isinstance(leaf, TRACED_TYPES)


def _owners(treedef: PyTreeDef, outer: type | None = None) -> Iterator[type | None]:
    """For each leaf, the class of the innermost module that holds it, if one does."""
    node = treedef.node_data()
    if node is None:
        yield outer
        return
    is_module = eqx.Module in node[0].__mro__  # far quicker than `issubclass` on an ABC
    for child in treedef.children():
        yield from _owners(child, node[0] if is_module else outer)


def module_numbers(leaves: Sequence[object], treedef: PyTreeDef) -> dict[int, type]:
    """The position of each Python number in a module, with that module's class."""
    positions = [i for i, leaf in enumerate(leaves) if is_number(leaf)]
    classes = list(_owners(treedef)) if positions else []
    return {i: cls for i in positions if (cls := classes[i])}


@dataclasses.dataclass
class Packed:
    """The traced leaves of a tree, which JAX gets in the tree's place.

    JAX shows `paths` in its errors, and refuses two branches whose `form` differs.
    """

    leaves: Sequence[Array]
    paths: tuple[str, ...]
    form: Hashable = None


jax.tree_util.register_pytree_with_keys(
    Packed,
    lambda node: (zip(node.paths, node.leaves, strict=True), (node.paths, node.form)),
    lambda data, leaves: Packed(list(leaves), *data),
    lambda node: (node.leaves, (node.paths, node.form)),
)


def paths_of(tree: PyTree, is_traced: Iterable[bool]) -> tuple[str, ...]:
    return tuple(path and f".{path}" for path in compress(leaf_paths(tree), is_traced))


class Operands:
    """The trees that one call gives its callbacks, split for `jax.lax`.

    A loop's carry is the first tree. With `has_xs`, the last tree is mapped over. With
    `has_index`, the callbacks take a loop's index before the trees.

    Attributes:
        held: The positions of the numbers in modules that JAX does not get.
        changed: The positions of those that it gets, since the body changes them.
        is_traced: For each leaf, whether JAX gets it.
        traced: The leaves that JAX gets.
        skeleton: All the rest.
    """

    def __init__(
        self, trees: tuple[PyTree, ...], has_xs: bool, has_index: bool
    ) -> None:
        self.trees, self.has_xs, self.has_index = trees, has_xs, has_index
        self._leaves, self._treedef = flatten(trees)
        self.sizes = [child.num_leaves for child in self._treedef.children()]
        self._numbers: dict[int, type] = {}
        roles = roles_of(tuple(map(type, self._leaves)))
        self.is_traced = list(roles.is_array)
        if roles.has_metadata:
            self._numbers = module_numbers(self._leaves, self._treedef)
            self.is_traced = [
                is_traceable(leaf) and position not in self._numbers
                for position, leaf in enumerate(self._leaves)
            ]
        self._split(frozenset())

    def _split(self, changed: Set[int]) -> None:
        self.held, self.changed = self._numbers.keys() - changed, changed
        self.traced, self.skeleton = split_leaves(
            self._leaves, self._treedef, self.is_traced
        )

    def tracing(self, changed: Set[int]) -> "Operands":
        """The same trees, of which JAX also gets the numbers at these positions."""
        other = copy.copy(self)
        other.is_traced = [
            is_traced or position in changed
            for position, is_traced in enumerate(self.is_traced)
        ]
        other._split(changed)
        return other

    def fill(self, traced: Sequence[object]) -> tuple[PyTree, ...]:
        """Copies of the trees, with these values for their traced leaves."""
        return self.skeleton.snapshot().fill(traced)

    def paths(self) -> list[tuple[str, ...]]:
        """For each tree, the paths of its traced leaves."""
        flags = iter(self.is_traced)
        masks = [list(islice(flags, size)) for size in self.sizes]
        return list(map(paths_of, self.trees, masks))

    def names(self, fn: Callable[..., Any], positions: Set[int]) -> str:
        """The paths of some leaves, from the names of a callback's parameters on."""
        index = (None,) if self.has_index else ()
        leaves = call_leaves((fn, (*index, *self.trees), {}))
        paths = [path for path, _ in leaves][-len(self._leaves) :]
        names = [paths[position] for position in sorted(positions)]
        return ", ".join(names[:5]) + (" and others" if names[5:] else "")

    def traced_in_output(self, output: PyTree) -> list[bool]:
        """For each leaf of a callback's output, whether JAX gets it.

        A layer from `xs` keeps its numbers, as it does in `xs`. Its class tells such a
        layer, so that no shape depends on a value.
        """
        leaves, treedef = flatten(output)
        numbers = module_numbers(leaves, treedef)
        xs_start = sum(self.sizes[:-1] if self.has_xs else self.sizes)
        layers = {cls for i, cls in self._numbers.items() if i >= xs_start}
        return [
            is_traceable(leaf) and numbers.get(i) not in layers
            for i, leaf in enumerate(leaves)
        ]
