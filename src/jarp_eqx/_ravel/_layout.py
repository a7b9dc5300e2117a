"""The static half of a `Structure`, and how other trees are read against it."""

import bisect
import collections
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jarp_eqx._partition._arrays import (
    is_complex,
    is_number_list,
    refuse_unit_or_mask,
    x64_is_on,
)
from jarp_eqx._partition._guard import Guard, guard_for
from jarp_eqx._partition._skeleton import Skeleton, roles_of
from jarp_eqx._paths._diff import (
    Difference,
    differs_in_form,
    first_difference,
    match,
)
from jarp_eqx._paths._entries import EntryMask
from jarp_eqx._paths._parts import (
    Part,
    leaf_parts,
    leaf_paths,
    marked_fields,
    parts,
    shown,
    subtree,
)
from jarp_eqx._paths._rules import Rule, read_rules
from jarp_eqx._paths._selection import (
    is_inexact_leaf,
    spread,
)
from jarp_eqx._ravel._bounds import VectorBounds
from jarp_eqx._ravel._kernels import (
    SMALL,
    Plan,
    Shape,
    Vector,
    from_host,
    is_on_device,
    join_leaves,
    plan_for,
    promote,
    zeros,
)
from jarp_eqx._text import Table, described, entry_name, short

_T = TypeVar("_T")


_MISMATCH = "The tree does not match the one that was ravelled (recorded vs given)"


_type_of = operator.attrgetter("aval.shape", "aval.dtype")  # an array's own are slow


_identity = operator.attrgetter(
    "skeleton", "array_shapes", "selected", "recorded_plan", "entries", "bounds"
)


class Marked(NamedTuple):
    """What the fields say about the selected leaves, beyond their bounds.

    Attributes:
        transformed: The indices of the leaves that have a transform.
        fixed: The indices of the floating leaves that have `trainable=False`.
        has_hidden: Whether any leaf lies in a `repr=False` field.
    """

    transformed: list[int]
    fixed: set[int]
    has_hidden: bool

    @classmethod
    def among(cls, all_parts: Sequence[Part], chosen: Sequence[Part]) -> "Marked":
        marked = cls([], set(), any(leaf.is_hidden for leaf in chosen))
        for index, leaf in enumerate(chosen):
            fields = marked_fields(all_parts, leaf)
            if any(field.transform is not None for _, field in fields):
                marked.transformed.append(index)
            if leaf.is_fixed and is_inexact_leaf(leaf.value):
                marked.fixed.add(index)
        return marked


class Layout:
    """Which tree a `Structure` is about, and which of its arrays are in the vector.

    The `Plan` is kept apart because JAX's caches hold it, and must hold no metadata.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        array_shapes: tuple[Shape, ...],
        selected: tuple[bool, ...],
        plan: Plan,
        entries: Mapping[int, EntryMask],
        bounds: VectorBounds,
    ) -> None:
        self.skeleton = skeleton
        self.array_shapes, self.selected = array_shapes, selected  # for each array
        self.recorded_plan = plan  # in which a masked leaf is a row of its entries
        self.entries = entries  # by position among the selected leaves
        self.bounds = bounds
        self._had_x64 = x64_is_on()
        self._reads = 0
        self._known: tuple[Guard, list[object], list[bool]] | None = None

    def __repr__(self) -> str:
        return f"<layout of {self.plan.size} {self.plan.dtype} entries>"

    def __hash__(self) -> int:
        return hash(
            (self.skeleton, self.recorded_plan, self.bounds, *self.entries.values())
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and _identity(self) == _identity(other)

    @property
    def is_narrowed(self) -> bool:
        """Whether it was made with 64-bit types, which are off by now."""
        return self._had_x64 and not x64_is_on()

    @property
    def plan(self) -> Plan:
        plan = self.recorded_plan
        if self.is_narrowed:
            return plan_for(plan.shapes, plan.dtypes, plan.split_complex)
        return plan

    @functools.cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The whole shape of each selected leaf."""
        return tuple(compress(self.array_shapes, self.selected))

    @functools.cached_property
    def in_vector(self) -> list[bool]:
        """For each leaf of the tree, whether it is in the vector."""
        selected = iter(self.selected)
        return [flag and next(selected) for flag in self.skeleton.roles.is_array]

    @functools.cached_property
    def leaf_paths(self) -> list[str]:
        def read(tree: PyTree) -> list[str]:
            paths = leaf_paths(tree)
            counts = collections.Counter(paths)  # a dict key may itself hold a dot
            keys = (key for key, _ in jax.tree.leaves_with_path(tree))
            pairs = zip(paths, keys, strict=True)
            return [p if counts[p] == 1 else jtu.keystr(key) for p, key in pairs]

        return self.inspect(read)

    @functools.cached_property
    def paths(self) -> list[str]:
        return list(compress(self.leaf_paths, self.in_vector))

    def path_of(self, index: int) -> str:
        return shown(self.paths[index])

    @functools.cached_property
    def left_out_paths(self) -> list[str]:
        """The arrays that are left out, and then those with an entry mask."""
        of_arrays = compress(self.leaf_paths, self.skeleton.roles.is_array)
        whole = compress(of_arrays, map(operator.not_, self.selected))
        return [*map(shown, whole), *map(self.path_of, self.entries)]

    @functools.cached_property
    def marked(self) -> Marked:
        """`ravel` sets this. A layout from a pickle asks the classes."""

        def read(tree: PyTree) -> Marked:
            all_parts = parts(tree)
            chosen = list(compress(leaf_parts(all_parts), self.in_vector))
            return Marked.among(all_parts, chosen)

        return self.inspect(read)

    def ravel(self, tree: PyTree) -> jax.Array:
        """The vector of a tree like the recorded one, where `None` is zeros."""
        plan, batch, leaves = self.plan, (), self._recognise(tree)
        if leaves is None:
            leaves, batch = self.read(tree)
            for index, leaf in enumerate(leaves):
                if leaf is None and index in self.marked.fixed:
                    raise ValueError(
                        f"{self.path_of(index)} is in the vector but is None here, as "
                        "jarp.filter_grad leaves a trainable=False field. Take its "
                        "gradient with equinox.filter_grad, or with jax.grad of a "
                        "function of the vector. If zeros are meant, put them there."
                    )
                if leaf is None or getattr(leaf, "dtype", None) == jax.dtypes.float0:
                    shape = *batch, *self.shapes[index]
                    is_small = math.prod(shape) <= SMALL
                    leaves[index] = (np.zeros if is_small else zeros)(shape, plan.dtype)
            leaves = from_host(leaves, self.path_of)
            self._reads += 1
            # Writing a guard takes longer than one check, so it waits for a repeat.
            if self._reads > 1 and not (self._known or batch) and is_on_device(leaves):
                self._remember(tree)
        for index, entries in self.entries.items():
            leaves[index] = entries.take(leaves[index])
        return join_leaves(leaves, plan, batch, self.path_of)

    def _remember(self, tree: PyTree) -> None:
        leaves = self.skeleton.treedef.flatten_up_to(tree)
        is_array = roles_of(tuple(map(type, leaves))).is_array
        arrays = list(compress(leaves, is_array))
        if is_on_device(arrays) and (guard := guard_for(tree)):  # we hold its anchors
            in_vector = list(compress(self.in_vector, is_array))
            self._known = guard, list(map(_type_of, arrays)), in_vector

    def _recognise(self, tree: PyTree) -> list[Any] | None:
        """The selected leaves, if the tree is just like the one that was remembered."""
        if self._known is None or self.is_narrowed:
            return None
        guard, types, in_vector = self._known
        found = guard(tree)
        if found and is_on_device(found[0]) and list(map(_type_of, found[0])) == types:
            return list(compress(found[0], in_vector))
        return None

    def inspect(self, explain: Callable[[PyTree], _T]) -> _T:
        """Call `explain` on a tree like the recorded one, which holds tracers."""
        return self.skeleton.inspect(self._types, explain)

    @functools.cached_property
    def _types(self) -> list[jax.ShapeDtypeStruct]:
        dtypes = iter(self.plan.dtypes)
        return [
            jax.ShapeDtypeStruct(shape, next(dtypes) if flag else np.float32)
            for shape, flag in zip(self.array_shapes, self.selected, strict=True)
        ]

    def has_form_of(self, tree: PyTree) -> bool:
        """Whether a tree has the recorded nodes and metadata, and all the arrays."""
        found = match(self.skeleton, tree, eqx.is_array)
        return found is not None and not found[1]

    def read(self, tree: PyTree, is_strict: bool = False) -> tuple[list[Any], Shape]:
        """Check a tree, and give its selected leaves and its batch axes.

        Unless `is_strict`, a Python number or `None` may stand for an array.
        """
        skeleton, fits = self.skeleton, eqx.is_array if is_strict else eqx.is_array_like
        found = match(skeleton, tree, fits, allows_none=not is_strict)
        if found is None or found[1]:
            raise self._mismatch(tree, found, is_strict)
        arrays, batch = list(compress(found[0], skeleton.roles.is_array)), None
        rows = zip(arrays, self.array_shapes, self.selected, strict=True)
        for index, (array, recorded, is_selected) in enumerate(rows):
            if array is None:
                continue
            shape = getattr(array, "shape", ())
            leading = shape[: max(len(shape) - len(recorded), 0)]
            if is_selected:
                leading = batch = leading if batch is None else batch
            if shape != (expected := (*leading, *recorded)):
                path = list(compress(self.leaf_paths, skeleton.roles.is_array))[index]
                difference = Difference(path, "shape", expected, shape)
                raise ValueError(f"{_MISMATCH}: {difference}.")
        return list(compress(arrays, self.selected)), batch or ()

    def _mismatch(
        self, tree: PyTree, found: tuple[list[Any], list[int]] | None, is_strict: bool
    ) -> Exception:
        if found is None:

            def counts(difference: Difference) -> bool:
                is_allowed = difference.right is None and not is_strict
                return differs_in_form(difference) and not is_allowed

            detail = self.inspect(
                lambda ours: str(first_difference(ours, tree, counts))
            )
            return ValueError(f"{_MISMATCH}: {detail}.")
        skeleton, index = self.skeleton, found[1][0]
        path, leaf = self.leaf_paths[index], found[0][index]
        recorded = skeleton.leaves(self.array_shapes)[index]
        is_hidden = self.inspect(lambda t: leaf_parts(parts(t))[index].is_hidden)
        if skeleton.roles.is_array[index]:
            return TypeError(
                f"{_MISMATCH}: {shown(path)} was an array of shape {recorded}, but is "
                f"{type(leaf).__name__ if is_hidden else short(leaf)}."
            )
        hidden_in = path if is_hidden else None
        detail = Difference(path, "metadata", recorded, leaf, hidden_in)
        return ValueError(f"{_MISMATCH}: {detail}.")


def _values_to_broadcast(
    layout: Layout, given: PyTree, default: ArrayLike | None
) -> list[Any]:
    """The value for each selected leaf, from rules or from a prefix tree."""

    def read(value: object) -> list[Rule] | None:
        return read_rules(value, "broadcast") if isinstance(value, Mapping) else None

    def by_leaf(tree: PyTree) -> list[object]:
        all_parts, values = parts(tree), {}
        for _, named, value in spread(all_parts, given, "broadcast", read):
            values |= dict.fromkeys(subtree(all_parts, named.position), value)
        return [values.get(i) for i, part in enumerate(all_parts) if part.is_leaf]

    values = list(compress(layout.inspect(by_leaf), layout.in_vector))
    bare = [path for path, x in zip(layout.paths, values, strict=True) if x is None]
    if bare and default is None:
        raise ValueError(
            f"broadcast has no value for {short(bare)}. Add one, or pass default=."
        )
    return [_list_as_array(default if v is None else v) for v in values]


def _list_as_array(value: object) -> object:
    return np.asarray(value) if is_number_list(value) else value


def _as_bound(value: ArrayLike, dtype: np.dtype) -> ArrayLike:
    """Round a host value to the vector's float dtype: too large a bound is no bound."""
    if isinstance(value, jax.Array) or not jnp.issubdtype(dtype, jnp.inexact):
        return value
    with np.errstate(over="ignore"):
        return value if np.iscomplexobj(value) else np.asarray(value).astype(dtype)


def broadcast(layout: Layout, given: PyTree, default: ArrayLike | None) -> jax.Array:
    plan, values = layout.plan, _values_to_broadcast(layout, given, default)
    for index, value in enumerate(values):
        refuse_unit_or_mask(value, layout.path_of(index))
        if not eqx.is_array_like(value):
            raise TypeError(
                f"{layout.path_of(index)}: expected a scalar or an array to "
                f"broadcast, got {described(value)}."
            )
    values = from_host([_as_bound(v, plan.dtype) for v in values], layout.path_of)
    # A bound such as -inf must survive even if the leaves are all integers.
    dtype = promote([plan.dtype, *(v.dtype for v in values)], plan.split_complex)
    leaves, shapes = [], []
    rows = zip(values, layout.shapes, plan.is_split, strict=True)
    for index, (value, shape, is_split) in enumerate(rows):
        is_small = isinstance(value, np.ndarray) and math.prod(shape) <= SMALL
        xp: Any = np if is_small else jnp
        try:
            leaf = xp.broadcast_to(value, shape)
        except ValueError:
            raise ValueError(
                f"{layout.path_of(index)}: cannot broadcast {described(value)} to the "
                f"leaf's shape {shape}."
            ) from None
        if index in layout.entries:
            leaf = layout.entries[index].take(leaf)
        if is_split:
            parts = (
                (xp.real(leaf), xp.imag(leaf))
                if is_complex(leaf.dtype)
                else (leaf, leaf)
            )
            leaf = xp.stack(parts, axis=-1)
        leaves.append(leaf)
        shapes.append(leaf.shape)
    return join_leaves(
        leaves, plan_for(shapes, [dtype] * len(shapes), False), (), layout.path_of
    )


_MAX_ENTRY_ROWS = 1000


def entry_names(layout: Layout) -> Iterator[str]:
    rows = zip(layout.paths, layout.shapes, layout.plan.is_split, strict=True)
    for leaf, (path, shape, is_split) in enumerate(rows):
        indices = np.ndindex(shape)
        if entries := layout.entries.get(leaf):
            indices = zip(*np.unravel_index(entries.indices, shape), strict=True)
        for index in indices:
            name = entry_name(path, index)
            yield from (f"{name}.real", f"{name}.imag") if is_split else (name,)


def name_at(layout: Layout, position: int) -> str:
    """The name of one real entry, however many come before it."""
    leaf = bisect.bisect_right(layout.plan.offsets, position) - 1
    place = position - layout.plan.offsets[leaf]
    if entries := layout.entries.get(leaf):
        place = entries.indices[place]
    index = np.unravel_index(place, layout.shapes[leaf])
    return shown(entry_name(layout.paths[leaf], index))


def leaf_table(layout: Layout) -> Table:
    plan = layout.plan
    rows = zip(layout.paths, plan.dtypes, layout.shapes, plan.slices, strict=True)
    return Table(
        header=("path", "dtype", "shape", "slice"),
        read_rows=lambda: (
            (
                shown(path),
                dtype,
                f"part of {shape}" if leaf in layout.entries else shape,
                f"{part.start}:{part.stop}",
            )
            for leaf, (path, dtype, shape, part) in enumerate(rows)
        ),
        total_rows=len(plan.shapes),
        summary=f"Structure: {plan.size:,} {plan.dtype} entries; "
        f"arrays left out: {layout.selected.count(False):,}",
    )


def _entry_rows(layout: Layout, columns: Sequence[np.ndarray]) -> Iterator[Any]:
    return zip(map(shown, entry_names(layout)), *columns, strict=True)


def entry_table(layout: Layout, columns: Mapping[str, Vector]) -> Table:
    size, cells = layout.plan.size, []
    for name, column in columns.items():
        refuse_unit_or_mask(column, f"The column {name!r}")
        if np.shape(column) != (size,):
            raise ValueError(
                f"The column {name!r} needs one value for each of the {size} entries, "
                f"got {described(column)}. For a tree, pass structure.ravel(tree)."
            )
        cells.append(np.array(column))  # a solver goes on changing its own
    return Table(
        header=("name", *columns),
        read_rows=functools.partial(_entry_rows, layout, cells),
        total_rows=size,
        num_numeric=len(columns),
        limit=_MAX_ENTRY_ROWS,
    )
