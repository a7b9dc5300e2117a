"""The vector that a fit is differentiated by, and which entries it reports.

A bounded value is taken in natural units, and not as its parameter. The map flattens
out toward a bound, so that every fit would look converged there.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._constraints._starts import try_start
from jarp_eqx._parameters._builder import Builder, Recipe
from jarp_eqx._partition._arrays import at_least_float32, is_complex
from jarp_eqx._paths._parts import shown
from jarp_eqx._text import entry_name

_T = TypeVar("_T")

MAX_ENTRIES = 5000
# Derivatives are taken for as many coordinates at once as give this many numbers.
_CHUNK = 2**17


def reported_entries(recipe: Recipe) -> dict[str, np.ndarray]:
    """For each free or tied array, the flat positions of its entries that can move."""
    positions = {}
    for path, (shape, dtype) in recipe.arrays.items():
        origin = recipe.origins.get(path, path)
        is_listed = path in recipe.params or path in recipe.origins
        if not is_listed or not jnp.issubdtype(dtype, jnp.inexact):
            continue
        if origin in recipe.masks:
            positions[path] = recipe.masks[origin].indices
        elif origin in recipe.params or origin in recipe.origins:
            positions[path] = range(math.prod(shape))
        else:  # a copy of a fixed array
            positions[path] = range(0)
    count = sum(map(len, positions.values()))
    if count > MAX_ENTRIES:
        largest = max(positions, key=lambda path: len(positions[path]))
        raise ValueError(
            f"uncertainty: {count:,} entries are free or tied, and a dense covariance "
            f"is computed for {MAX_ENTRIES:,} at most. The largest array is "
            f"{shown(largest)}. Hold some fixed with select= or exclude=, or use "
            "jax.vmap for fits that are independent of each other."
        )
    return {path: np.asarray(each, int) for path, each in positions.items()}


def entry_names(recipe: Recipe) -> dict[str, list[str]]:
    """The names of the reported entries of each array."""
    return {
        path: [
            shown(entry_name(path, np.unravel_index(i, recipe.arrays[path][0])))
            for i in positions
        ]
        for path, positions in reported_entries(recipe).items()
    }


def by_path(recipe: Recipe, entries: Array) -> dict[str, Array]:
    """Cut a vector of reported entries into arrays, with zeros for fixed entries."""
    reported, batch, arrays = reported_entries(recipe), entries.shape[:-1], {}
    ends = list(itertools.accumulate(map(len, reported.values())))
    pieces = jnp.split(entries, ends[:-1], axis=-1)
    for (path, positions), piece in zip(reported.items(), pieces, strict=True):
        shape = recipe.arrays[path][0]
        if len(positions) < math.prod(shape):
            whole = jnp.zeros((*batch, math.prod(shape)), piece.dtype)
            piece = whole.at[..., positions].set(piece)
        arrays[path] = piece.reshape((*batch, *shape))
    return arrays


class Coordinates:
    """The free entries of a model as one vector, which is called a point.

    An array with a transform is there as its parameter, and any other as it is.
    """

    def __init__(self, build: Builder[Any]) -> None:
        self.build = build
        self.recipe = recipe = build._recipe
        self.reported = reported_entries(recipe)
        for path in self.reported:
            dtype = recipe.arrays[path][1]
            if is_complex(dtype):
                fix = "Make its real and imaginary parts two real arrays"
            elif dtype.itemsize < 4:
                fix = "Its derivatives are too coarse for errors: cast it to float32"
            else:
                continue
            raise TypeError(f"uncertainty: {shown(path)} is {dtype}. {fix}.")
        dtypes = [dtype for _, dtype in recipe.params.values()]
        self.dtype = at_least_float32(*dtypes)
        self.eps = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        self._sizes = [math.prod(shape) for shape, _ in recipe.params.values()]
        maps = {path: x for path, x in build._maps.items() if path in recipe.params}
        self._transforms = {path: x for path, x in maps.items() if x.transform}
        self._intervals = {path: x.bounds for path, x in maps.items() if x.bounds}

    @property
    def size(self) -> int:
        return sum(self._sizes)

    @functools.cached_property
    def is_transformed(self) -> np.ndarray:
        return np.repeat(
            [p in self._transforms for p in self.recipe.params], self._sizes
        )

    @functools.cached_property
    def is_bounded(self) -> np.ndarray:
        return np.repeat(
            [p in self._intervals for p in self.recipe.params], self._sizes
        )

    def path_at(self, index: int) -> str:
        """The path of the array that a coordinate belongs to."""
        return str(np.repeat(list(self.recipe.params), self._sizes)[index])

    def _join(self, pieces: Mapping[str, Any]) -> Array:
        flat = (jnp.ravel(jnp.asarray(x, self.dtype)) for x in pieces.values())
        return jnp.concatenate(list(flat))

    def point_of(self, params: PyTree) -> Array:
        maps, by_path = self.build._maps, self.build._by_path(params)
        for path, u in by_path.items():
            if path in maps and path not in self._transforms:
                by_path[path] = maps[path](u)
        return self._join(by_path)

    def resolution(self, params: PyTree, point: Array) -> Array:
        """How closely a solver can place each coordinate, given its rounding."""
        nearby = self.point_of(
            {key: u * (1 + 4 * self.eps) for key, u in params.items()}
        )
        return jnp.abs(nearby - point) + 4 * self.eps * jnp.abs(point)

    def _untied(self, point: Array) -> dict[str, Array]:
        recipe, free = self.recipe, {}
        pieces = jnp.split(point, list(itertools.accumulate(self._sizes))[:-1])
        for (path, (shape, dtype)), piece in zip(
            recipe.params.items(), pieces, strict=True
        ):
            x = piece.reshape(shape).astype(dtype)
            free[path] = self._transforms[path](x) if path in self._transforms else x
        return self.build._with_fixed(free)

    def arrays(self, point: Array) -> dict[str, Array]:
        """Every array of the model, by path."""
        return self.build._with_ties(self._untied(point), checks_values=False)

    def model(self, point: Array) -> PyTree:
        return self.recipe.fill(self.arrays(point))

    def entries(self, arrays: Mapping[str, Array]) -> Array:
        """The reported entries of arrays like the model's, as one vector."""
        return self._join(
            {p: jnp.ravel(arrays[p])[at] for p, at in self.reported.items()}
        )

    def bounds(self) -> tuple[Array, Array]:
        """The lower and the upper bound of each coordinate."""
        lower, upper = {}, {}
        for path, (shape, _) in self.recipe.params.items():
            interval = self._intervals.get(path)
            sides = interval.bounds().sides if interval else (-np.inf, np.inf)
            lower[path], upper[path] = (jnp.broadcast_to(x, shape) for x in sides)
        return self._join(lower), self._join(upper)

    def edges(self, point: Array) -> tuple[Array, Array]:
        """`bounds`, with one more wherever a transform runs into the end of its range.

        Near such an end a transform is exponential. Were it to go on in a straight
        line, it would reach the end when its parameter had moved by 1.
        """
        lower, upper = self.bounds()
        if not (indices := np.flatnonzero(self.is_transformed)).size:
            return lower, upper

        def transformed(point: Array) -> Array:
            arrays = self._untied(point)
            return self._join({path: arrays[path] for path in self._transforms})

        def ends(index: Array) -> tuple[Array, Array]:
            direction = jnp.zeros_like(point).at[index].set(1)

            def steepness(shift: Array) -> Array:
                at = point + shift * direction
                return jnp.abs(jax.jvp(transformed, (at,), (direction,))[1]).max()

            below, here, above = jax.vmap(steepness)(
                jnp.arange(-1, 2, dtype=self.dtype)
            )
            return (
                jnp.where(below < here / 2, point[index] - 1, -jnp.inf),
                jnp.where(above < here / 2, point[index] + 1, jnp.inf),
            )

        below, above = for_each(ends, indices, self.size)
        return lower.at[indices].set(below), upper.at[indices].set(above)

    def is_stuck(self, point: Array) -> Array:
        """Which reported entries a transform has rounded onto the end of its range."""
        arrays, stuck = self._untied(point), {}
        for path in self.reported:
            origin = self.recipe.origins.get(path, path)
            stuck[path] = np.zeros(self.recipe.arrays[path][0], bool)
            if value_map := self._transforms.get(origin):
                stuck[path] = try_start(value_map, arrays[origin]).is_refused
        return self.entries(stuck) != 0


def tangent_sizes(point: Array) -> Array:
    """The step by which each coordinate is differentiated: about its own size.

    A derivative by a step of 1 may overflow, where a value is 1e-24 or 1e22.
    """
    smallest = math.sqrt(jnp.finfo(point.dtype).tiny)
    return jax.lax.stop_gradient(
        jnp.where(point == 0, 1, jnp.maximum(jnp.abs(point), smallest))
    )


def for_each(function: Callable[[Array], _T], indices: np.ndarray, size: int) -> _T:
    """Map over coordinates, in chunks if each result has a large `size`."""
    chunk = max(_CHUNK // max(size, 1), 1)
    if len(indices) <= chunk:
        return jax.vmap(function)(jnp.asarray(indices))
    return jax.lax.map(function, jnp.asarray(indices), batch_size=chunk)


def derivative(
    function: Callable[[Array], Array], point: Array, index: Array, steps: Array
) -> tuple[Array, Array]:
    """A function's value, and its change by the step of one coordinate."""
    direction = jnp.where(jnp.arange(point.size, dtype=index.dtype) == index, steps, 0)
    return jax.jvp(function, (point,), (direction,))


def derivatives(
    function: Callable[[Array], Array], point: Array, steps: Array, size: int
) -> Array:
    """The transposed Jacobian, with a row for the step of each coordinate."""
    indices = np.arange(point.size)
    return for_each(lambda i: derivative(function, point, i, steps)[1], indices, size)
