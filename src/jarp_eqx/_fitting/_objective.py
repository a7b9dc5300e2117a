"""`Objective`: the user's function with its derivatives, as one compiled program.

The program dies with its objective, and so with the call that made it. A cache would
miss that the data which the function closes over have changed.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._fitting._covariance import Analysis, Array, Position, namespace
from jarp_eqx._fitting._function import CostFunction
from jarp_eqx._fitting._least_squares import of_residuals
from jarp_eqx._fitting._likelihood import of_likelihood
from jarp_eqx._internals import is_tracing
from jarp_eqx._parameters._coordinates import Coordinates
from jarp_eqx._partition._arrays import gathered
from jarp_eqx._paths._parts import shown
from jarp_eqx._text import noting, short

# Derivatives are taken along as many directions at once as give this many numbers.
_CHUNK = 2**17
# A likelihood does not show how much data it has, so it is taken to have this much.
_LIKELIHOOD_SIZE = 2**13

_MODES = {
    False: "forward mode. With diffrax, pass adjoint=diffrax.ForwardMode()",
    True: "both modes. With diffrax, pass adjoint=diffrax.DirectAdjoint()",
}


def step_sizes(point: Array, dtype: np.dtype) -> Array:
    """The step by which each coordinate is differentiated: about its own size.

    A derivative by a step of 1 may overflow, where a value is 1e-24 or 1e22. The step
    is a power of two, so that it adds no rounding.
    """
    xp, smallest = namespace(point), np.finfo(dtype).minexp // 2
    exponents = xp.where(point == 0, 1, xp.frexp(point)[1])
    return xp.ldexp(xp.ones_like(point), xp.maximum(exponents - 1, smallest))


def changes_along(
    function: Callable[[Array], Array], point: Array, directions: Array, size: int
) -> tuple[Array, Array]:
    """A function's value, and its change along each row of `directions`.

    `size` is how many numbers one derivative takes. Large ones go in chunks.
    """

    def along(direction: Array) -> tuple[Array, Array]:
        return jax.jvp(function, (point,), (direction,))

    chunk = max(_CHUNK // max(size, 1), 1)
    if len(directions) <= chunk:
        return jax.vmap(along, out_axes=(None, 0))(directions)
    rows = jax.lax.map(lambda each: along(each)[1], directions, batch_size=chunk)
    return function(point), rows


def on_host(tree: PyTree) -> PyTree:
    """Concrete arrays as NumPy's, with the floating ones in float64."""

    def convert(leaf: object) -> np.ndarray:
        array = gathered(leaf)
        return array.astype(float) if array.dtype.kind == "f" else array

    return jax.tree.map(convert, tree)


class Derivatives(NamedTuple):
    """The function at one point.

    Attributes:
        cost: The negative log-likelihood, if that is what the function gives.
        values: The residuals, or the gradient of that likelihood.
        rows: The change of those values along each direction.
    """

    cost: Array | None
    values: Array
    rows: Array


class Entries(NamedTuple):
    """The entries of the model at one point.

    Attributes:
        values: Their values.
        rows: Their change along each direction.
        is_stuck: Which of them a transform has rounded onto the end of its range.
        breaks_a_tie: Whether a tied one is outside its own bounds.
        edges: For each coordinate, whether its transform runs out below it, and above.
    """

    values: Array
    rows: Array
    is_stuck: Array
    breaks_a_tie: Array
    edges: Array


class Candidate(NamedTuple):
    """A point, with what the derivatives there say about it."""

    point: Array
    analysis: Analysis
    entries: Entries


class Objective:
    """What a fit minimises, as a function of its coordinates.

    Outside every transform, its methods take and give NumPy arrays of float64. Under
    one, they take and give JAX's. Use it in a `with` block.
    """

    def __init__(
        self,
        caller: str,
        coordinates: Coordinates,
        *,
        residuals: Callable[[Any], PyTree] | None,
        nll: Callable[[Any], object] | None,
        where: PyTree,
        absolute_sigma: bool,
    ) -> None:
        if not isinstance(absolute_sigma, bool | np.bool_):
            raise TypeError(
                f"{caller}: absolute_sigma is True or False; got "
                f"{short(absolute_sigma)}. If you know the noise, divide the residuals "
                "by it and pass True."
            )
        self.function = function = CostFunction(
            caller, coordinates, residuals, nll, where
        )
        self.caller, self.coordinates, self.eps = caller, coordinates, function.eps
        self.is_likelihood, self.absolute_sigma = (
            function.is_likelihood,
            bool(absolute_sigma),
        )
        self.is_traced = is_tracing()
        self.bounds, self.count = self.to_working(
            (coordinates.bounds(), function.count)
        )
        count = function.size if self.is_traced else self.count
        if not self.is_likelihood and count <= (
            0 if absolute_sigma else coordinates.size
        ):
            raise ValueError(
                f"{caller}: {count} residuals cannot give both {coordinates.size} free "
                "values and the noise. Divide them by their known noise and pass "
                "absolute_sigma=True, or hold some values fixed."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Free the programs now, even if a cycle or a traceback holds this object.

        While a program lives, JAX reuses its float32 copy of each NumPy array that it
        closes over. The next fit would then miss a change in place to the data.
        """
        vars(self).clear()

    def to_working(self, tree: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, tree) if self.is_traced else on_host(tree)

    def derivatives(self, point: Array, directions: Array) -> Derivatives:
        """Differentiate the function. This is for traced values only."""
        function = self.function
        with noting(f"{self.caller} differentiates in {_MODES[self.is_likelihood]}."):
            if self.is_likelihood:
                changes = changes_along(
                    jax.grad(function), point, directions, _LIKELIHOOD_SIZE
                )
                return Derivatives(function(point), *changes)
            changes = changes_along(function, point, directions, function.size)
            return Derivatives(None, *changes)

    def _entries(self, point: Array, directions: Array) -> Entries:
        coordinates = self.coordinates

        def values(point: Array) -> Array:
            return coordinates.entries_of(coordinates.arrays(point))

        arrays = coordinates.arrays(point)
        return Entries(
            *changes_along(values, point, directions, coordinates.size),
            coordinates.is_stuck(arrays),
            coordinates.breaks_a_tie(arrays),
            _edges(coordinates, point),
        )

    @functools.cached_property
    def _program(self) -> Callable[[Array, Array], tuple[Derivatives, Entries]]:
        return jax.jit(lambda *args: (self.derivatives(*args), self._entries(*args)))

    def measure(self, point: Array, directions: Array) -> tuple[Derivatives, Entries]:
        dtype = self.coordinates.dtype
        results = self._program(point.astype(dtype), directions.astype(dtype))
        return results if self.is_traced else on_host(results)

    def steps(self, point: Array) -> Array:
        return step_sizes(point, self.coordinates.dtype)

    def at(self, point: Array) -> Derivatives:
        """The function, with its change by the step of each coordinate."""
        return self.measure(point, namespace(point).diag(self.steps(point)))[0]

    def rounded(self, point: np.ndarray) -> np.ndarray:
        """The nearest point that the model's dtype holds."""
        with np.errstate(over="ignore"):
            return point.astype(self.coordinates.dtype).astype(float)

    def analyse(
        self,
        point: Array,
        bounds: tuple[Array, Array] | None = None,
        resolution: Array = 0,
    ) -> Candidate:
        """Judge a point.

        Args:
            point: The point.
            bounds: Other bounds than the model's own.
            resolution: The rounding that each coordinate has beside its own.
        """
        xp, steps = namespace(point), self.steps(point)
        (cost, values, rows), entries = self.measure(point, xp.diag(steps))
        lower, upper = bounds or self.bounds
        at = Position(
            point,
            xp.where(entries.edges[0], point - 1, lower),
            xp.where(entries.edges[1], point + 1, upper),
            resolution + self.eps * abs(point),
            steps,
            self.eps,
            self.coordinates.is_constrained,
        )
        with np.errstate(all="ignore"):
            if self.is_likelihood:
                analysis = of_likelihood(
                    at,
                    cost,
                    values,
                    rows,
                    lambda point, directions: self.measure(point, directions)[0].rows,
                    self.coordinates.is_transformed,
                )
            else:
                analysis = of_residuals(
                    at, values, rows, self.count, self.absolute_sigma
                )
        return Candidate(point, analysis, entries)

    def require_finite(self, point: np.ndarray, place: str, fix: str) -> None:
        """Refuse a point, called `place`, where the function or a derivative is NaN."""
        cost, values, rows = self.at(point)
        if cost is not None and not np.isfinite(cost):
            raise ValueError(
                f"{self.caller}: the negative log-likelihood is {cost} at {place}. "
                f"{fix}."
            )
        if cost is None and not np.isfinite(values).all():
            index = np.isfinite(values).argmin()
            raise ValueError(
                f"{self.caller}: the residual at position {index} is {values[index]} "
                f"at {place}. {fix}. For missing data, pass where=~np.isnan(y)."
            )
        indices, positions = np.nonzero(~np.isfinite(rows))
        if not indices.size:
            return
        # A NaN may spread to the derivatives by all values, and then points to none.
        paths = set(map(self.coordinates.path_at, set(indices.tolist())))
        by = f" by {shown(paths.pop())}" if len(paths) == 1 else ""
        of = f" of the residual at position {positions[0]}" if cost is None else ""
        raise ValueError(
            f"{self.caller}: the derivative{of}{by} is not finite at {place}. Look for "
            "a root, a power or a logarithm of zero, or a NaN that jnp.where hides, "
            "and leave those data out. For extreme sizes, enable 64-bit types."
        )


def _edges(coordinates: Coordinates, point: Array) -> Array:
    """For each coordinate, whether its transform runs out just below it, and above.

    Near the end of its range a transform is exponential. Were it to go on in a straight
    line, it would reach the end when its parameter had moved by 1.
    """
    if not coordinates.transforms:
        return np.zeros((2, coordinates.size), bool)

    def transformed(point: Array) -> Array:
        arrays = coordinates.arrays(point)
        return coordinates.join(arrays[path] for path in coordinates.transforms)

    def steepness(shift: Array, direction: Array) -> Array:
        _, change = jax.jvp(transformed, (point + shift * direction,), (direction,))
        return abs(change).max()

    shifts = jnp.arange(-1, 2, dtype=point.dtype)
    directions = jnp.eye(coordinates.size, dtype=point.dtype)
    below, here, above = jax.vmap(jax.vmap(steepness, (None, 0)), (0, None))(
        shifts, directions
    )
    return jnp.stack([below, above]) < here[None] / 2
