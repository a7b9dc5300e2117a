"""`Objective`: the user's function with its derivatives, as one compiled program.

The program dies with its objective, and so with the call that made it. A cache would
miss that the data which the function closes over have changed.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._fitting._covariance import Analysis, Array, Position, namespace
from jarp_eqx._fitting._least_squares import of_residuals
from jarp_eqx._fitting._likelihood import of_likelihood
from jarp_eqx._internals import is_tracing
from jarp_eqx._parameters._coordinates import Coordinates
from jarp_eqx._partition._arrays import gathered, is_complex, refuse_unit_or_mask
from jarp_eqx._paths._parts import shown
from jarp_eqx._text import described, noting, short

MAX_ENTRIES = 5000
# Derivatives are taken along as many directions at once as give this many numbers.
_CHUNK = 2**17
# A likelihood does not show how much data it has, so it is taken to have this much.
_LIKELIHOOD_SIZE = 2**13

_USE_JAX_NUMPY = (
    "The function is traced, to differentiate it. Apply jax.numpy to the fitted "
    "values, and not NumPy, math or SciPy, and branch on them with jnp.where. Convert "
    "pandas data with .to_numpy()."
)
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

    Attributes:
        size: How many numbers the function gives.
        eps: The relative rounding of the coordinates, or of the function if it is more.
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
        function = nll if residuals is None else residuals
        if not callable(function) or not (residuals is None or nll is None):
            raise TypeError(
                f"{caller} takes exactly one of residuals= and nll=, each a function "
                "of the model."
            )
        if not isinstance(absolute_sigma, bool | np.bool_):
            raise TypeError(
                f"{caller}: absolute_sigma is True or False; got "
                f"{short(absolute_sigma)}. If you know the noise, divide the residuals "
                "by it and pass True."
            )
        if nll is not None and where is not None:
            raise TypeError(
                f"{caller}: where= is a mask for residuals. Leave missing data out of "
                "the sum that nll= gives."
            )
        _require_supported(caller, coordinates)
        self.caller, self.coordinates, self.eps = caller, coordinates, coordinates.eps
        self.is_likelihood, self.absolute_sigma = nll is not None, bool(absolute_sigma)
        self.is_traced = is_tracing()
        self.bounds = self.to_working(coordinates.bounds())
        self._trace(function, where)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Free the programs now, even if a cycle or a traceback holds this object.

        While a program lives, JAX reuses its float32 copy of each NumPy array that it
        closes over. The next fit would then miss a change in place to the data.
        """
        vars(self).clear()

    def _trace(self, function: Callable[[Any], PyTree], where: PyTree) -> None:
        """Run the user's function, for the only time, and check what it gives."""
        coordinates = self.coordinates
        point = jax.ShapeDtypeStruct((coordinates.size,), coordinates.dtype)

        @jax.jit
        def of_point(point: Array) -> PyTree:
            return jax.tree.map(jnp.asarray, function(coordinates.model(point)))

        with _advising_jax_numpy():
            result = of_point.eval_shape(point)
        leaves = jax.tree.leaves(result)
        for leaf in leaves:
            if jnp.issubdtype(leaf.dtype, jnp.inexact):
                self.eps = max(self.eps, float(jnp.finfo(leaf.dtype).eps))
        self._of_point = of_point
        if self.is_likelihood:
            self.size = _LIKELIHOOD_SIZE
            _require_one_number(self.caller, result)
            return
        self._masks = _masks(self.caller, result, where)
        parts = [2 if is_complex(leaf.dtype) else 1 for leaf in leaves]
        self.size = sum(n * leaf.size for n, leaf in zip(parts, leaves, strict=True))
        self.count = self.to_working(np.int32(self.size))
        if self._masks is not None:
            counts = (
                n * mask.sum() for n, mask in zip(parts, self._masks, strict=True)
            )
            self.count = self.to_working(
                sum(counts, start=np.int32(0)).astype(np.int32)
            )
        known_count = self.size if self.is_traced else self.count
        if known_count <= (0 if self.absolute_sigma else coordinates.size):
            raise ValueError(
                f"{self.caller}: {known_count} residuals cannot give both "
                f"{coordinates.size} free values and the noise. Divide them by their "
                "known noise and pass absolute_sigma=True, or hold some values fixed."
            )

    def to_working(self, tree: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, tree) if self.is_traced else on_host(tree)

    def function(self, point: Array) -> Array:
        """The residuals as one real vector, or the negative log-likelihood."""
        result, dtype = self._of_point(point), self.coordinates.dtype
        if self.is_likelihood:
            return result.astype(dtype)
        leaves, pieces = jax.tree.leaves(result), []
        if self._masks is not None:
            leaves = map(jnp.where, self._masks, leaves, map(jnp.zeros_like, leaves))
        for leaf in leaves:
            pieces += [leaf.real, leaf.imag] if is_complex(leaf.dtype) else [leaf]
        return jnp.concatenate([piece.astype(dtype).ravel() for piece in pieces])

    def derivatives(self, point: Array, directions: Array) -> Derivatives:
        """Differentiate the function. This is for traced values only."""
        with noting(f"{self.caller} differentiates in {_MODES[self.is_likelihood]}."):
            if not self.is_likelihood:
                values, rows = changes_along(
                    self.function, point, directions, self.size
                )
                return Derivatives(None, values, rows)
            gradient = jax.grad(self.function)
            values, rows = changes_along(gradient, point, directions, self.size)
            return Derivatives(self.function(point), values, rows)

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

    def is_no_worse(self, new: Candidate, old: Candidate) -> Array:
        """Whether a cost has risen by no more than rounding and one error explain."""
        noise, cost = old.analysis.covariance.noise, old.analysis.cost
        allowed = namespace(cost).nan_to_num(noise) ** 2 / 2 + 100 * self.eps * abs(
            cost
        )
        return new.analysis.cost <= cost + allowed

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


@contextmanager
def _advising_jax_numpy() -> Iterator[None]:
    with (
        noting(_USE_JAX_NUMPY, jax.errors.TracerArrayConversionError),
        noting(_USE_JAX_NUMPY, jax.errors.ConcretizationTypeError),
    ):
        yield


def _require_supported(caller: str, coordinates: Coordinates) -> None:
    counts = {path: len(own) for path, own in coordinates.positions.items()}
    if sum(counts.values()) > MAX_ENTRIES:
        raise ValueError(
            f"{caller}: {sum(counts.values()):,} entries are free or tied, and a dense "
            f"covariance is computed for {MAX_ENTRIES:,} at most. The largest array is "
            f"{shown(max(counts, key=counts.__getitem__))}. Hold some fixed with "
            "select= or exclude=, or use jax.vmap for fits that are independent of "
            "each other."
        )
    for path in counts:
        dtype = coordinates.types[path][1]
        if is_complex(dtype):
            fix = "Make its real and imaginary parts two real arrays"
        elif dtype.itemsize < 4:
            fix = "Its derivatives are too coarse for errors: cast it to float32"
        else:
            continue
        raise TypeError(f"{caller}: {shown(path)} is {dtype}. {fix}.")


def _require_one_number(caller: str, result: PyTree) -> None:
    is_scalar = getattr(result, "shape", None) == ()
    if not (is_scalar and jnp.issubdtype(result.dtype, jnp.floating)):
        raise TypeError(
            f"{caller}: nll= must give one real number, the sum over the data; got "
            f"{described(result)}."
        )


def _masks(caller: str, result: PyTree, where: PyTree) -> list[Array] | None:
    """Check the types of the residuals, and give each of their arrays its mask."""
    leaves, treedef = jax.tree.flatten(result)
    if not leaves or (len(leaves) == 1 and not leaves[0].ndim):
        raise TypeError(
            f"{caller}: residuals= must give an array with an entry for each data "
            f"point, and not their sum of squares; got {described(result)}. For a "
            "negative log-likelihood, use nll=."
        )
    if where is None:
        return None
    masks = []
    with noting(
        f"{caller}: where= must be a tree like the residuals, {short(result)}."
    ):
        for given, leaf in zip(treedef.flatten_up_to(where), leaves, strict=True):
            refuse_unit_or_mask(given, f"{caller}(where=)")
            mask = given if isinstance(given, jax.core.Tracer) else gathered(given)
            if mask.dtype != bool:
                raise TypeError(
                    f"{caller}: where= takes bools, with True for the data to use; "
                    f"got {described(given)}. To weight residuals, multiply them."
                )
            masks.append(namespace(mask).broadcast_to(mask, leaf.shape))
    return masks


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
