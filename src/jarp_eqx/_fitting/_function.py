"""The user's `residuals=` or `nll=`: its checks, and its result as real numbers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._fitting._covariance import Array, namespace
from jarp_eqx._parameters._coordinates import Coordinates
from jarp_eqx._partition._arrays import gathered, is_complex, refuse_unit_or_mask
from jarp_eqx._paths._parts import shown
from jarp_eqx._text import described, noting, short

_MAX_ENTRIES = 5000

_USE_JAX_NUMPY = (
    "The function is traced, to differentiate it. Apply jax.numpy to the fitted "
    "values, and not NumPy, math or SciPy, and branch on them with jnp.where. Convert "
    "data from pandas or a FITS file with np.asarray(column, float)."
)


class CostFunction:
    """The user's function, of a point. It is traced here, for the only time.

    Attributes:
        is_likelihood: Whether it gives a negative log-likelihood, and not residuals.
        size: How many real numbers it gives.
        count: How many of those are data. It is traced if the mask is.
        eps: The relative rounding of the coordinates, or of the result if that is more.
    """

    def __init__(
        self,
        caller: str,
        coordinates: Coordinates,
        residuals: Callable[[Any], PyTree] | None,
        nll: Callable[[Any], object] | None,
        where: PyTree,
    ) -> None:
        function = nll if residuals is None else residuals
        if not callable(function) or not (residuals is None or nll is None):
            raise TypeError(
                f"{caller} takes exactly one of residuals= and nll=, each a function "
                "of the model."
            )
        if nll is not None and where is not None:
            raise TypeError(
                f"{caller}: where= is a mask for residuals. Leave missing data out of "
                "the sum that nll= gives."
            )
        _require_supported(caller, coordinates)

        @jax.jit
        def of_point(point: Array) -> PyTree:
            return jax.tree.map(jnp.asarray, function(coordinates.model(point)))

        self._of_point, self._dtype = of_point, coordinates.dtype
        with noting(_USE_JAX_NUMPY, TypeError):
            point = jax.ShapeDtypeStruct((coordinates.size,), self._dtype)
            result = of_point.eval_shape(point)
        self.is_likelihood = nll is not None
        if self.is_likelihood:
            _require_one_number(caller, result)
        else:
            _require_residuals(caller, result)

        leaves = jax.tree.leaves(result)
        inexact = (x.dtype for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact))
        self.eps = max([coordinates.eps, *(float(jnp.finfo(x).eps) for x in inexact)])
        self._masks = None if where is None else _masks(caller, result, where)
        self.size, self.count = 0, np.int32(0)
        for index, leaf in enumerate(leaves):
            parts = 2 if is_complex(leaf.dtype) else 1
            used = (
                leaf.size
                if self._masks is None
                else self._masks[index].sum(dtype=np.int32)
            )
            self.size, self.count = (
                self.size + parts * leaf.size,
                self.count + parts * used,
            )

    def __call__(self, point: Array) -> Array:
        """The residuals as one real vector, or the negative log-likelihood."""
        result = self._of_point(point)
        if self.is_likelihood:
            return result.astype(self._dtype)
        leaves, pieces = jax.tree.leaves(result), []
        if self._masks is not None:
            leaves = map(jnp.where, self._masks, leaves, map(jnp.zeros_like, leaves))
        for leaf in leaves:
            pieces += [leaf.real, leaf.imag] if is_complex(leaf.dtype) else [leaf]
        return jnp.concatenate([piece.astype(self._dtype).ravel() for piece in pieces])


def _require_supported(caller: str, coordinates: Coordinates) -> None:
    counts = {path: len(own) for path, own in coordinates.positions.items()}
    if sum(counts.values()) > _MAX_ENTRIES:
        raise ValueError(
            f"{caller}: {sum(counts.values()):,} entries are free or tied, and a dense "
            f"covariance is computed for {_MAX_ENTRIES:,} at most. The largest array "
            f"is {shown(max(counts, key=counts.__getitem__))}. Hold some fixed with "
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


def _require_residuals(caller: str, result: PyTree) -> None:
    leaves = jax.tree.leaves(result)
    if not leaves or (len(leaves) == 1 and not leaves[0].ndim):
        raise TypeError(
            f"{caller}: residuals= must give an array with an entry for each data "
            f"point, and not their sum of squares; got {described(result)}. For a "
            "negative log-likelihood, use nll=."
        )


def _masks(caller: str, result: PyTree, where: PyTree) -> list[Array]:
    """The mask of each array of the residuals, at its shape."""
    (leaves, treedef), masks = jax.tree.flatten(result), []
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
