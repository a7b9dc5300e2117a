"""Which leaves `jax.lax` gets to trace.

It gets all that it would trace by itself: arrays and Python numbers. The exceptions are
numbers in modules, which stay metadata if they lie in `xs` or if they are `held`.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from itertools import compress, islice
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from jarp_eqx._partition._arrays import NUMBERS, PyTreeDef, flatten
from jarp_eqx._partition._skeleton import TRACED_TYPES, roles_of, split_leaves
from jarp_eqx._paths._parts import leaf_paths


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


def owners(treedef: PyTreeDef, outer: type | None = None) -> Iterator[type | None]:
    """For each leaf, the class of the innermost module that holds it, if one does."""
    node = treedef.node_data()
    if node is None:
        yield outer
        return
    is_module = eqx.Module in node[0].__mro__  # far quicker than `issubclass` on an ABC
    for child in treedef.children():
        yield from owners(child, node[0] if is_module else outer)


def module_numbers(leaves: Sequence[object], treedef: PyTreeDef) -> dict[int, type]:
    """The position of each Python number in a module, with that module's class."""
    positions = [i for i, leaf in enumerate(leaves) if is_number(leaf)]
    classes = list(owners(treedef)) if positions else []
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
        held: The positions of the module numbers that are to stay metadata.
        numbers: The module numbers outside `xs`, as `module_numbers` gives them.
        is_traced: For each leaf, whether JAX gets it.
        traced: The leaves that JAX gets.
        skeleton: All the rest.
    """

    def __init__(
        self,
        trees: tuple[PyTree, ...],
        has_xs: bool,
        has_index: bool,
        held: Set[int] = frozenset(),
    ) -> None:
        self.trees, self.held = trees, held
        self.has_xs, self.has_index = has_xs, has_index
        self.leaves, treedef = flatten(trees)
        self.sizes = [child.num_leaves for child in treedef.children()]
        self.numbers: dict[int, type] = {}
        self._classes_in_xs: set[type] = set()
        roles = roles_of(tuple(map(type, self.leaves)))
        self.is_traced = list(roles.is_array)
        if roles.has_metadata:
            self._trace_numbers(treedef)
        self.traced, self.skeleton = split_leaves(self.leaves, treedef, self.is_traced)

    def _trace_numbers(self, treedef: PyTreeDef) -> None:
        self.is_traced = list(map(is_traceable, self.leaves))
        xs_start = len(self.leaves) - (self.sizes[-1] if self.has_xs else 0)
        for position, cls in module_numbers(self.leaves, treedef).items():
            self.is_traced[position] = position < xs_start and position not in self.held
            if position < xs_start:
                self.numbers[position] = cls
            else:
                self._classes_in_xs.add(cls)

    def fill(self, traced: Sequence[object]) -> tuple[PyTree, ...]:
        """Copies of the trees, with these values for their traced leaves."""
        return self.skeleton.snapshot().fill(traced)

    def paths(self) -> list[tuple[str, ...]]:
        """For each tree, the paths of its traced leaves."""
        flags = iter(self.is_traced)
        masks = [list(islice(flags, size)) for size in self.sizes]
        return list(map(paths_of, self.trees, masks))

    def traced_numbers(self) -> dict[int, type]:
        """Those of `numbers` that are traced, by their index in `traced`."""
        positions = enumerate(compress(range(len(self.leaves)), self.is_traced))
        return {i: self.numbers[p] for i, p in positions if p in self.numbers}

    def protected_floats(self) -> dict[int, type]:
        """The `traced_numbers` that a training step must not take for weights."""
        if self.held or not self.jax_would_refuse:
            return {}
        numbers = self.traced_numbers().items()
        return {i: cls for i, cls in numbers if isinstance(self.traced[i], float)}

    @property
    def jax_would_refuse(self) -> bool:
        """Whether some leaf is metadata, so that `jax.lax` would refuse the call."""
        return self.skeleton.roles.has_metadata

    def traced_in_output(self, output: PyTree) -> list[bool]:
        """For each leaf of a callback's output, whether JAX gets it.

        A layer from `xs` keeps its numbers, as it does in `xs`. Its class tells such a
        layer, so that no shape depends on a value.
        """
        leaves, treedef = flatten(output)
        numbers = module_numbers(leaves, treedef)
        return [
            is_traceable(leaf) and numbers.get(i) not in self._classes_in_xs
            for i, leaf in enumerate(leaves)
        ]
