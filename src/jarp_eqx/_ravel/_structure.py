"""`Structure`: the map between a tree and its flat vector."""

import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NoReturn, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from jarp_eqx._constraints._starts import Subject, require_start, try_start
from jarp_eqx._internals import is_staging
from jarp_eqx._partition._arrays import (
    AnyArray,
    as_plain_numpy,
    at_least_float32,
    eager_if_concrete,
    is_complex,
    is_number_list,
    is_numeric,
    refuse_unit_or_mask,
)
from jarp_eqx._paths._parts import NoWeights
from jarp_eqx._ravel._bounds import VectorBounds, real_dtype, slack_by_leaf
from jarp_eqx._ravel._kernels import (
    Vector,
    cut_vector,
    require_narrow_leaves,
    zeros,
)
from jarp_eqx._ravel._layout import (
    Layout,
    broadcast,
    entry_names,
    entry_table,
    leaf_table,
    name_at,
)
from jarp_eqx._ravel._stored import (
    LeftOut,
    copies_for_tree,
    from_stored,
    require_narrow_arrays,
    same_array,
    to_stored,
    unboxed,
)
from jarp_eqx._text import Table, described

_T = TypeVar("_T")


class Structure(NoWeights, Generic[_T]):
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

    __slots__ = ("__weakref__", "_layout", "_left_out")
    _layout: Layout
    _left_out: tuple[LeftOut, ...]

    def __init__(self) -> None:
        raise TypeError("A Structure comes from jarp.ravel(tree).")

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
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
        return jtu.treedef_is_leaf(self._layout.skeleton.treedef) and bool(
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
        return list(entry_names(self._layout))

    @property
    def lower(self) -> np.ndarray:
        """The lower bound of each entry, which is `-inf` where there is none."""
        return self._bounds.of_entries(real_dtype(self.dtype)).lower

    @property
    def upper(self) -> np.ndarray:
        """The upper bound of each entry, which is `inf` where there is none."""
        return self._bounds.of_entries(real_dtype(self.dtype)).upper

    @property
    def _bounds(self) -> VectorBounds:
        layout = self._layout
        if transformed := layout.marked.transformed:
            raise ValueError(
                f"{layout.path_of(transformed[0])} has a transform, which bounds "
                "cannot express. Use params, build = jarp.parameters(tree), and "
                "ravel(params) for a vector; or leave the field out with exclude=."
            )
        return layout.bounds

    def _vector(self, given: Vector) -> AnyArray:
        """Check that the user passed a vector, with any batch axes in front."""
        array: Any = given
        if not isinstance(given, jax.Array):
            refuse_unit_or_mask(given, "The vector")
            items = list(given) if isinstance(given, tuple) else given
            is_on_host = hasattr(type(given), "__array__") or is_number_list(items)
            array = as_plain_numpy(np.asarray(items)) if is_on_host else None
        if array is None or array.shape[-1:] != (self.size,):
            raise ValueError(
                f"Expected a vector of {self.size} entries, with any batch axes in "
                f"front; got {described(given)}. For a tree, use structure.ravel."
            )
        if not is_numeric(array.dtype):
            raise TypeError(f"Expected a vector of numbers, got {described(given)}.")
        return array

    def _is_tree(self, given: Any) -> bool:
        """Whether an argument of `unravel` is to be checked as a tree."""
        layout = self._layout
        if not jtu.is_tree_node(type(given)):
            if not (self.is_leaf and eqx.is_array(given)):
                return False
            is_vectors = given.shape[-1:] == (self.size,)
            return not is_vectors and given.shape == layout.array_shapes[0]
        return not isinstance(given, list | tuple) or layout.has_form_of(given)

    def _matching(self, tree: PyTree, dtype: np.dtype | None) -> _T:
        """Return a tree that needs no rebuilding, or say where it does not match."""
        leaves, _ = self._layout.read(tree, is_strict=True)
        for index, leaf in enumerate(leaves):
            if dtype is not None and leaf.dtype != dtype:
                raise TypeError(
                    f"{self._layout.path_of(index)} is {leaf.dtype}, and a tree comes "
                    f"back as it is. To make it {dtype}, unravel structure.ravel(tree)."
                )
        return tree

    def _vector_to_map(self, given: Vector) -> jax.Array:
        """A vector in the dtype that the maps work in."""
        array = self._vector(given)
        if not self._bounds:  # it is the user's result, so it must be a copy
            is_real = not is_complex(array.dtype)
            return jnp.array(array, real_dtype(self.dtype) if is_real else None)
        if is_complex(array.dtype):
            raise TypeError("Bounds need a real vector: ravel with split_complex=True.")
        # JAX may share NumPy's memory, which a solver goes on to change.
        convert = jnp.array if isinstance(array, np.ndarray) else jnp.asarray
        return convert(array, at_least_float32(self.dtype))

    def _tree_from(self, pieces: list[Any]) -> _T:
        """The tree with these pieces of a vector, and the arrays that are not in it."""
        layout, left_out = self._layout, self._left_out
        if left_out:
            if layout.is_narrowed and (layout.entries or is_staging()):
                require_narrow_arrays(left_out, layout.left_out_paths)
            num_whole = len(left_out) - len(layout.entries)
            for (leaf, entries), whole in zip(
                layout.entries.items(), left_out[num_whole:], strict=True
            ):
                pieces[leaf] = entries.put(pieces[leaf], unboxed(whole))
            sources = iter(copies_for_tree(left_out[:num_whole])), iter(pieces)
            pieces = [next(sources[flag]) for flag in layout.selected]
        return layout.skeleton.fill(pieces)

    def unravel(self, flat: Vector | _T, dtype: DTypeLike | None = None) -> _T:
        """Rebuild a tree from a vector, or a batched tree from a batch of vectors.

        The arrays that are left out of the vector get their recorded values, and no
        batch axes. So to turn a direction into a tree, with zeros for those arrays,
        take `jax.jvp` of this method.

        Args:
            flat: A JAX array, a NumPy array or a list of numbers. Whatever can be read
                as vectors is. Anything else must be a tree that matches the recorded
                one, or a batch of such trees, and comes back as it is.
            dtype: A dtype for all the selected leaves, in place of their own. An
                integer leaf gets the nearest integer that it can hold.

        Examples:
            >>> _, structure = jarp.ravel({"w": jnp.ones(2), "n": jnp.array(1)})
            >>> structure.unravel(np.array([2.9, 4.0, 5.0]))
            {'w': Array([4., 5.], dtype=float32), 'n': Array(3, dtype=int32)}
        """
        override = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
        if self._is_tree(flat):
            return self._matching(flat, override)
        layout, vector = self._layout, self._vector(cast(Vector, flat))
        pieces = cut_vector(vector, layout.plan, override)
        if layout.is_narrowed and override is None:
            require_narrow_leaves(vector, layout.recorded_plan, layout.path_of)
        return self._tree_from(pieces)

    def ravel(self, tree: PyTree) -> jax.Array:
        """Flatten a tree like the recorded one; a batched tree gives a batch.

        Args:
            tree: The tree. `None` for a selected leaf, as `filter_grad` gives,
                counts as zeros, but is an error for a `trainable=False` field.

        Examples:
            >>> params = {"w": jnp.ones(2), "n": jnp.array(3)}
            >>> _, structure = jarp.ravel(params)
            >>> grads = jarp.filter_grad(lambda p: p["n"] * p["w"].sum())(params)
            >>> structure.ravel(grads)
            Array([0., 3., 3.], dtype=float32)
        """
        if eqx.is_array(tree) and not self.is_leaf:
            raise ValueError(
                "Expected a tree like the one that was ravelled, got "
                f"{described(tree)}. To make a tree of a vector, use unravel."
            )
        return self._layout.ravel(tree)

    def broadcast(
        self, prefix: PyTree, *, default: ArrayLike | None = None
    ) -> jax.Array:
        """Build a vector, such as scales or step sizes, from values for whole subtrees.

        Args:
            prefix: A scalar, a prefix tree, or `{rule: value}`. Each scalar or array
                in it is broadcast to the leaves below it. With `split_complex`, a real
                value holds for both parts of a complex entry.
            default: The value for the leaves that get none.

        Examples:
            >>> _, structure = jarp.ravel({"rate": jnp.ones(2), "shift": jnp.ones(())})
            >>> structure.broadcast({"rate": 0.0}, default=-np.inf)
            Array([  0.,   0., -inf], dtype=float32)
        """
        return broadcast(self._layout, prefix, default)

    def constrain(self, u: Vector) -> jax.Array:
        """Map any real vector to one strictly inside the bounds, entry by entry.

        The map is smooth and increasing: logistic between two bounds, exponential
        beside one, and the identity where there is none. Batch axes go in front.

        Examples:
            >>> _, structure = jarp.ravel(jnp.ones(2), bounds={"**": (0, [4, np.inf])})
            >>> structure.constrain([0.0, 0.0])
            Array([2., 1.], dtype=float32)
        """
        x = self._vector_to_map(u)
        for value_map in self._bounds.maps():
            x = value_map(x)
        return x.astype(real_dtype(self.dtype)) if self._bounds else x

    def unconstrain(self, x: Vector) -> jax.Array:
        """Invert [`constrain`][jarp_eqx.Structure.constrain].

        Raises:
            ValueError: If an entry is no valid start, as in
                [`parameters`][jarp_eqx.parameters].

        Examples:
            >>> _, structure = jarp.ravel(jnp.ones(2), bounds={"**": (0, [4, np.inf])})
            >>> structure.unconstrain([2.0, 1.0])
            Array([0., 0.], dtype=float32)
        """
        layout = self._layout

        def entry(position: int) -> str:
            return f"unconstrain: {name_at(layout, position % self.size)}"

        with eager_if_concrete(x):
            u = given = self._vector_to_map(x)
            for value_map in self._bounds.maps():
                subject = Subject(
                    "unconstrain: the vector", entry, layout.marked.has_hidden
                )
                start = try_start(value_map, u, slack_by_leaf(given, layout.plan))
                u = require_start(start, value_map, u, subject)
            return u

    def log_det(self, u: Vector) -> jax.Array:
        """The log of the Jacobian determinant of `constrain`, for each vector.

        A sampler's density is `logp(s.unravel(s.constrain(u))) + s.log_det(u)`.

        Examples:
            >>> _, structure = jarp.ravel(jnp.ones(2), bounds={"**": (0, None)})
            >>> structure.log_det([1.0, 2.0])
            Array(3., dtype=float32)
        """
        total = zeros(self._vector(u).shape[:-1], at_least_float32(self.dtype))
        for value_map in self._bounds.maps():
            for slopes in value_map.log_det_terms(self._vector_to_map(u)):
                total += slopes.sum(axis=-1, dtype=total.dtype)
        return total

    def table(self, /, **columns: Vector) -> Table:
        """Tabulate vectors by entry, as text or in a notebook as HTML.

        The table is cut after 1,000 rows. Its `to_dict()` has all of them, unrounded.

        Examples:
            >>> flat, structure = jarp.ravel({"rate": jnp.array([0.5, 2.0])})
            >>> structure.table(value=flat, stderr=[0.01, 0.25])
            name     value  stderr
            rate[0]    0.5    0.01
            rate[1]      2    0.25
        """
        return entry_table(self._layout, columns)

    def __repr__(self) -> str:
        return repr(leaf_table(self._layout))

    def _repr_html_(self) -> str:
        return leaf_table(self._layout)._repr_html_()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure) or self._layout != other._layout:
            return False
        return all(map(same_array, self._left_out, other._left_out))

    def __hash__(self) -> int:
        if self._left_out:
            raise TypeError(
                "A Structure that carries arrays is not hashable. Pass it to jit as "
                "an ordinary argument: it is a PyTree."
            )
        return hash(self._layout)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return load, to_stored(self._layout, self._left_out)


def assemble(layout: Layout, left_out: Iterable[LeftOut]) -> Structure[Any]:
    structure = object.__new__(Structure)
    object.__setattr__(structure, "_layout", layout)
    object.__setattr__(structure, "_left_out", tuple(left_out))
    return structure


def load(version: int, *fields: object) -> Structure[Any]:
    """Open a pickled `Structure`. Pickles name this function: keep it here."""
    return assemble(*from_stored(version, *fields))


def _flatten(
    structure: Structure[Any],
) -> tuple[list[tuple[Any, object]], tuple[Layout, object]]:
    layout = structure._layout
    if layout.is_narrowed:
        require_narrow_arrays(structure._left_out, layout.left_out_paths)
    # The key is stored data: a `state_dict` of a Structure holds it.
    return [(jtu.GetAttrKey("_kept"), structure._left_out)], (
        layout,
        layout.skeleton.for_jit,
    )


jtu.register_pytree_with_keys(
    Structure, _flatten, lambda data, children: assemble(data[0], *children)
)
