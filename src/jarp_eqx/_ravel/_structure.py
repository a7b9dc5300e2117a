"""`Structure`: the map between a tree and its flat vector."""

import operator
import types
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax.typing import DTypeLike

from jarp_eqx._ravel._broadcast import broadcast
from jarp_eqx._ravel._cut import cut
from jarp_eqx._ravel._join import from_host, is_on_device, join
from jarp_eqx._ravel._kept import restore, same_array
from jarp_eqx._ravel._layout import MISMATCH, Layout
from jarp_eqx._ravel._plan import Shape, plan_for
from jarp_eqx._text import described
from jarp_eqx.tree._data import is_number_list
from jarp_eqx.tree._table import MAX_ROWS, Table
from jarp_eqx.tree._walk import shown

_FORMAT = 1


class Structure:
    """Maps between trees like the one given to [`ravel`][jarp_eqx.ravel] and vectors.

    It is immutable and picklable, and a PyTree whose leaves are the arrays left
    out of the vector. Without any, it is hashable too.

    Examples:
        >>> _, structure = jarp.ravel({"w": jnp.ones((2, 2)), "b": jnp.ones(())})
        >>> structure
        path  dtype    shape   slice
        b     float32  ()        0:1
        w     float32  (2, 2)    1:5
        Structure: 5 float32 entries; arrays left out: 0
    """

    __slots__ = ("__weakref__", "_kept", "_layout")
    _layout: Layout
    _kept: tuple[Any, ...]

    def __init__(self) -> None:
        raise TypeError("A Structure comes from jarp.ravel(tree).")

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError("A Structure is immutable; ravel another tree instead.")

    __delattr__ = __setattr__

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self._layout.plan.size

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the vector."""
        return self._layout.plan.dtype

    @property
    def is_leaf(self) -> bool:
        """Whether the recorded tree was itself one array."""
        return self._layout.static.skeleton.treedef.is_leaf() and bool(
            self._layout.selected
        )

    @property
    def slices(self) -> Mapping[str, slice]:
        """Each selected leaf's part of the vector, by a path like `"layers.0.bias"`."""
        pairs = zip(self._layout.paths, self._layout.plan.slices, strict=True)
        return types.MappingProxyType(dict(pairs))

    @property
    def names(self) -> list[str]:
        """A label for each entry of the vector, like `"w[0,1]"`, built at each use."""
        plan = self._layout.plan
        rows = zip(self._layout.paths, plan.shapes, plan.is_split, strict=True)
        return [
            f"{path}[{','.join(map(str, index))}]{part}" if shape else path + part
            for path, shape, is_split in rows
            for index in np.ndindex(shape)
            for part in ((".real", ".imag") if is_split else ("",))
        ]

    def _is_vector(self, value: Any, as_leaf: Any) -> bool:
        """Whether to read an array as vectors. A lone leaf could be read either way."""
        shape, plan = value.shape, self._layout.plan
        if shape[-1:] != (plan.size,) or (
            plan.split_complex and np.iscomplexobj(value)
        ):
            return False
        is_lone_leaf = self.is_leaf and bool(plan.shapes)
        return len(shape) == 1 or not (is_lone_leaf and as_leaf(shape, plan.shapes[0]))

    def _wrong_length(self, value: Any) -> ValueError:
        return ValueError(
            f"Expected a vector of {self.size} entries, with any batch axes in front, "
            f"or a tree like the one that was ravelled; got {described(value)}."
        )

    def unravel(self, flat: Any, dtype: DTypeLike | None = None) -> Any:
        """Rebuild a tree from a vector, or a batched tree from a batch of vectors.

        Args:
            flat: A JAX array, a NumPy array or a list of numbers. A tree that
                already matches is returned unchanged.
            dtype: A dtype for all the selected leaves, in place of their own. An
                integer leaf gets the nearest integer that it can hold.

        Examples:
            >>> _, structure = jarp.ravel({"w": jnp.ones(2), "n": jnp.array(1)})
            >>> structure.unravel(np.array([2.9, 4.0, 5.0]))
            {'w': Array([4., 5.], dtype=float32), 'n': Array(3, dtype=int32)}
        """
        layout, value = self._layout, flat
        if is_number_list(flat) and (self.size or not flat):
            value = np.asarray(flat)
        if eqx.is_array(value) and self._is_vector(value, operator.eq):
            override = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
            leaves = cut(value, layout.plan, override)
            return layout.static.skeleton.fill(layout.arrays(leaves, self._kept))
        if eqx.is_array(value) and not (
            self.is_leaf and (value.shape,) == layout.plan.shapes
        ):
            raise self._wrong_length(value)
        for index, leaf in enumerate(layout.read(value)[0]):
            if leaf is None:
                raise ValueError(f"{MISMATCH}: {layout.path_of(index)} is None.")
        if value is flat and dtype is None:
            return flat
        return self.unravel(self.ravel(value), dtype)

    def ravel(self, tree: Any) -> jax.Array:
        """Flatten a tree like the recorded one; a batched tree gives a batch.

        Args:
            tree: The tree. `None` for a selected leaf, as `filter_grad` gives,
                counts as zeros. A vector that is already flat is returned as it is.

        Examples:
            >>> params = {"w": jnp.ones(2), "n": jnp.array(3)}
            >>> _, structure = jarp.ravel(params)
            >>> grads = jarp.filter_grad(lambda p: p["n"] * p["w"].sum())(params)
            >>> structure.ravel(grads)
            Array([0., 3., 3.], dtype=float32)
        """
        if eqx.is_array(tree):
            if self._is_vector(tree, _ends_with):
                return tree
            if not self.is_leaf:
                raise self._wrong_length(tree)
        layout, plan = self._layout, self._layout.plan
        leaves, batch = layout.read(tree)
        if not is_on_device(leaves):
            for index, leaf in enumerate(leaves):
                if leaf is None or getattr(leaf, "dtype", None) == jax.dtypes.float0:
                    leaves[index] = np.zeros((*batch, *plan.shapes[index]), plan.dtype)
            leaves = from_host(leaves, layout.path_of)
        return join(leaves, plan, batch, layout.path_of)

    def broadcast(self, prefix: Any) -> jax.Array:
        """Build a vector, such as bounds or scales, from values for whole subtrees.

        Args:
            prefix: A scalar, or a prefix tree of scalars or arrays, each of which is
                broadcast to the leaves below it. With `split_complex`, a real value
                holds for both parts of a complex entry.

        Examples:
            >>> _, structure = jarp.ravel({"rate": jnp.ones(2), "shift": jnp.ones(())})
            >>> structure.broadcast({"rate": 0.0, "shift": -np.inf})
            Array([  0.,   0., -inf], dtype=float32)
        """
        return broadcast(self._layout, prefix)

    def _table(self) -> Table:
        plan = self._layout.plan
        rows = zip(
            self._layout.paths, plan.dtypes, plan.shapes, plan.slices, strict=True
        )
        return Table(
            header=("path", "dtype", "shape", "slice"),
            rows=[
                (shown(path), str(dtype), str(shape), f"{part.start}:{part.stop}")
                for path, dtype, shape, part in list(rows)[:MAX_ROWS]
            ],
            total_rows=len(plan.shapes),
            summary=f"Structure: {self.size:,} {self.dtype} entries; "
            f"arrays left out: {len(self._kept):,}",
        )

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure) or self._layout != other._layout:
            return False
        return all(map(same_array, self._kept, other._kept))

    def __hash__(self) -> int:
        if self._kept:
            raise TypeError(
                "A Structure that carries arrays is not hashable. Pass it to jit as "
                "an ordinary argument: it is a PyTree."
            )
        return hash(self._layout)

    def __reduce__(self) -> tuple[Any, ...]:
        layout, plan = self._layout, self._layout.plan
        dtypes = [dtype.name for dtype in plan.dtypes]
        stored = layout.static, layout.selected, plan.shapes, dtypes, plan.split_complex
        return load, (_FORMAT, *stored, self._kept)


def _ends_with(shape: Shape, suffix: Shape) -> bool:
    return shape[len(shape) - len(suffix) :] == suffix


def assemble(layout: Layout, kept: Sequence[Any]) -> Structure:
    structure = object.__new__(Structure)
    object.__setattr__(structure, "_layout", layout)
    object.__setattr__(structure, "_kept", tuple(kept))
    return structure


def load(version: int, *stored: Any) -> Structure:
    """Open a pickled `Structure`. Pickles name this function: keep it here."""
    if version != _FORMAT:
        raise ValueError(
            f"This Structure has format {version}, and this release reads format "
            f"{_FORMAT}. Upgrade jarp-eqx."
        )
    static, selected, shapes, dtypes, split_complex, kept = stored
    plan = plan_for(shapes, map(jnp.dtype, dtypes), split_complex)
    sources = (np.shape(restore(array)) for array in kept), iter(shapes)
    array_shapes = tuple(next(sources[flag]) for flag in selected)
    return assemble(Layout(static, array_shapes, selected, plan), kept)


jtu.register_pytree_with_keys(
    Structure,
    lambda s: (
        [(jtu.GetAttrKey("_kept"), s._kept)],
        (s._layout, s._layout.static.for_jit),
    ),
    lambda data, children: assemble(data[0], *children),
)
