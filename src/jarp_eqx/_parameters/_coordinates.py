"""`Coordinates`: a builder's free entries as one vector, for the code that fits them.

A bounded value is taken in natural units, and not as its parameter. Its map flattens
out toward a bound, so that every fit would look converged there.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._constraints._bounds import Bounds
from jarp_eqx._constraints._maps import ValueMap, is_outside
from jarp_eqx._constraints._starts import (
    Subject,
    error_at_entry,
    require_start,
    try_start,
)
from jarp_eqx._parameters._builder import Builder
from jarp_eqx._parameters._parameters import Plan, start_subject
from jarp_eqx._partition._arrays import (
    AnyArray,
    at_least_float32,
    eager_if_concrete,
    from_numpy,
    gathered,
    has_tracers,
)
from jarp_eqx._paths._parts import shown
from jarp_eqx._text import entry_name


class Entry(NamedTuple):
    """One number of a model that a fit moves, either freely or through a tie."""

    name: str
    is_tied: bool
    is_hidden: bool


class Coordinates:
    """The free entries of a model as one vector, which is called a point.

    An array with a transform is there as its parameter, and any other as it is. The
    *entries* are the numbers that a point moves: the free ones and the tied ones.

    Attributes:
        build: The builder that this is a view of.
        types: The shape and the dtype of every array of the model, by path.
        slices: Where each free array lies in a point.
        positions: For each free or tied array, the flat positions of its entries.
        transforms: The map of each free array that has a transform.
        dtype: The dtype of a point.
    """

    def __init__(self, build: Builder[Any]) -> None:
        self.build, self._recipe = build, build._recipe
        self.types, self.slices, self.size = self._recipe.arrays, {}, 0
        for path, (shape, _) in self._recipe.params.items():
            self.slices[path] = slice(self.size, self.size + math.prod(shape))
            self.size += math.prod(shape)
        self.positions = dict(self._positions())
        self._maps = {p: x for p, x in build._maps.items() if p in self.slices}
        self.transforms = {p: x for p, x in self._maps.items() if x.transform}
        self.dtype = at_least_float32(*(x for _, x in self._recipe.params.values()))

    def _positions(self) -> Iterator[tuple[str, np.ndarray]]:
        recipe = self._recipe
        moving = recipe.params.keys() | recipe.origins.keys()
        for path, (shape, dtype) in recipe.arrays.items():
            origin = recipe.origins.get(path, path)
            if path not in moving or not jnp.issubdtype(dtype, jnp.inexact):
                continue
            if origin in recipe.masks:
                yield path, recipe.masks[origin].indices
            else:  # a copy of a fixed array has no entries
                yield path, np.arange(math.prod(shape) if origin in moving else 0)

    @property
    def eps(self) -> float:
        """The relative rounding of the coarsest coordinate."""
        return max(float(jnp.finfo(x).eps) for _, x in self._recipe.params.values())

    @functools.cached_property
    def is_transformed(self) -> np.ndarray:
        flags = np.zeros(self.size, bool)
        for path in self.transforms:
            flags[self.slices[path]] = True
        return flags

    @property
    def is_constrained(self) -> bool:
        return any(x.bounds or x.transform for x in self._maps.values())

    def is_hidden(self, path: str) -> bool:
        return path in self._recipe.hidden

    def path_at(self, index: int) -> str:
        """The path of the array that a coordinate belongs to."""
        return next(path for path, own in self.slices.items() if index < own.stop)

    def name_of(self, path: str, position: int) -> str:
        return shown(entry_name(path, np.unravel_index(position, self.types[path][0])))

    def entries(self) -> list[Entry]:
        return [
            Entry(self.name_of(p, i), p in self._recipe.origins, self.is_hidden(p))
            for p, positions in self.positions.items()
            for i in positions
        ]

    def fixed(self) -> Iterator[tuple[str, Any]]:
        """The path and the value of each array or number that a point does not set.

        The arrays that are only partly free are among them.
        """
        for part in self._recipe.outline:
            if not part.is_node and part.value is not None:  # a Python number
                yield part.path, part.value
            elif part.path in self.build._fixed:
                yield part.path, self.build._fixed[part.path]

    def join(self, pieces: Iterable[Any]) -> AnyArray:
        """One vector of these arrays. It is NumPy's, unless one of them is traced."""
        pieces = list(pieces)
        xp: Any = jnp if has_tracers(pieces) else np
        flat = [xp.asarray(x, self.dtype).ravel() for x in pieces]
        return xp.concatenate(flat)

    def point_of(self, params: PyTree) -> tuple[AnyArray, AnyArray]:
        """The point that `params` stand for, and how far their rounding moves it."""
        by_path = self.build._by_path(params)
        maps = {p: x for p, x in self._maps.items() if p not in self.transforms}

        def mapped(
            maps: dict[str, ValueMap], by_path: dict[str, Array]
        ) -> list[dict[str, Array]]:
            return [
                {p: value_map(by_path[p] * factor) for p, value_map in maps.items()}
                for factor in (1, 1 + 4 * self.eps)
            ]

        # One program for all the maps, which dies with this call.
        results = jax.jit(mapped)(maps, by_path) if maps else ({}, {})
        point, nearby = (self.join((by_path | result).values()) for result in results)
        return point, abs(nearby - point)

    def point_at(self, plan: Plan) -> AnyArray:
        """The point of the model that was planned. A value may lie on its bound.

        A traced NaN passes, so that one bad start does not stop a batch of fits.
        """
        free = {}
        for path in self.slices:
            x, mask = plan.arrays[path], self._recipe.masks.get(path)
            value_map = self._maps.get(path, ValueMap())
            x = x if has_tracers(x) else from_numpy(gathered(x), shown(path))
            x = x if mask is None else mask.take(x)
            subject = start_subject(plan, path, x.shape, mask)
            if value_map.transform is not None:
                with eager_if_concrete((x, value_map)):
                    start = try_start(value_map, jnp.asarray(x))
                    if has_tracers(x):
                        is_refused = start.is_refused & ~jnp.isnan(x).any()
                        start = start._replace(is_refused=is_refused)
                x = require_start(start, value_map, x, subject)
            elif value_map.bounds is not None:
                x = _inside(x, value_map.bounds.bounds(), subject)
            free[path] = x
        return self.join(free.values())

    def bounds(self) -> tuple[AnyArray, AnyArray]:
        """The lower and the upper bound of each coordinate."""
        lower, upper = {}, {}
        for path, (shape, _) in self._recipe.params.items():
            interval = self._maps.get(path, ValueMap()).bounds
            sides = interval.bounds().sides if interval else (-np.inf, np.inf)
            xp: Any = jnp if has_tracers(sides) else np
            lower[path], upper[path] = (xp.broadcast_to(x, shape) for x in sides)
        return self.join(lower.values()), self.join(upper.values())

    def arrays(self, point: AnyArray, *, checks_ties: bool = False) -> dict[str, Array]:
        """Every array of the model, by path."""
        free = {}
        for path, (shape, dtype) in self._recipe.params.items():
            x: Any = point[self.slices[path]].reshape(shape).astype(dtype)
            x = jax.device_put(x) if isinstance(x, np.ndarray) else x
            free[path] = self.transforms[path](x) if path in self.transforms else x
        untied = self.build._with_fixed(free)
        return self.build._with_ties(untied, checks_values=checks_ties)

    def model(self, point: AnyArray) -> PyTree:
        return self._recipe.fill(self.arrays(point))

    def entries_of(self, arrays: Mapping[str, Any]) -> AnyArray:
        """The entries of arrays like the model's, as one vector."""
        pieces = []
        for path, positions in self.positions.items():
            flat = arrays[path].ravel()
            pieces.append(flat if len(positions) == flat.size else flat[positions])
        return self.join(pieces)

    def by_path(self, entries: AnyArray, fill: float = 0) -> dict[str, AnyArray]:
        """Cut vectors of entries into arrays, with `fill` where a number is fixed."""
        xp: Any = np if isinstance(entries, np.ndarray) else jnp
        batch, arrays, start = entries.shape[:-1], {}, 0
        for path, positions in self.positions.items():
            shape = self.types[path][0]
            piece = entries[..., start : start + len(positions)]
            start += len(positions)
            if len(positions) < math.prod(shape):
                source = np.full(math.prod(shape), len(positions))
                source[positions] = np.arange(len(positions))
                filler = xp.full((*batch, 1), fill, entries.dtype)
                piece = xp.concatenate([piece, filler], axis=-1)[..., source]
            arrays[path] = piece.reshape((*batch, *shape))
        return arrays

    def is_stuck(self, arrays: Mapping[str, Array]) -> AnyArray:
        """Which entries a transform has rounded onto the end of its range."""
        stuck = {}
        for path in self.positions:
            origin = self._recipe.origins.get(path, path)
            stuck[path] = np.zeros(self.types[path][0], bool)
            if value_map := self.transforms.get(origin):
                stuck[path] = try_start(value_map, arrays[origin]).is_refused
        return self.entries_of(stuck) != 0

    def breaks_a_tie(self, arrays: Mapping[str, Array]) -> Array | bool:
        """Whether a tied array lies outside its own bounds or transform."""
        is_broken = False
        for path in self.build._maps.keys() & self._recipe.origins.keys():
            value_map = self.build._maps[path]
            if value_map.bounds is None:
                is_broken |= try_start(value_map, arrays[path]).is_refused.any()
            else:
                is_broken |= is_outside(arrays[path], value_map.bounds).any()
        return is_broken


def _inside(x: AnyArray, bounds: Bounds, subject: Subject) -> AnyArray:
    """Give `x`, or raise if it is outside its bounds."""
    is_wrong = (x < bounds.lower) | (x > bounds.upper)
    fix = "Start inside them, or widen them."
    if has_tracers(is_wrong):
        return error_at_entry(
            jnp.asarray(x), is_wrong, subject, f"is outside its bounds. {fix}"
        )
    if not is_wrong.any():
        return x
    position = int(is_wrong.argmax())
    value = "" if subject.is_hidden else f" {np.ravel(x)[position]!s}, which is"
    raise ValueError(
        f"{subject.entry(position)} is{value} outside its bounds {bounds}. {fix}"
    )
