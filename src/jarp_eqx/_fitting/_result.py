"""`Uncertainty`: a fit with its errors, or a batch of such fits."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._fitting._covariance import (
    Array,
    Covariance,
    namespace,
    propagate,
)
from jarp_eqx._fitting._objective import (
    Candidate,
    Objective,
    changes_along,
    on_host,
    step_sizes,
)
from jarp_eqx._fitting._stored import upgraded
from jarp_eqx._fitting._table import Report
from jarp_eqx._internals import is_tracing
from jarp_eqx._parameters._builder import Builder, has_values
from jarp_eqx._parameters._coordinates import Coordinates
from jarp_eqx._partition._arrays import AnyArray, has_tracers
from jarp_eqx._text import described

_T = TypeVar("_T")
_R = TypeVar("_R")


class Uncertainty(eqx.Module, Generic[_T]):
    """A fit with its errors, from [`fit`][jarp_eqx.fit] or from `uncertainty`.

    It prints as a table. It is a PyTree of arrays, so `jax.vmap` gives a batch of fits,
    where every array has the batch axes in front. `jarp.tree.take` picks one out.
    For a fit that was made outside jit, the errors are NumPy's float64.

    An error is infinite if the data do not determine the value. It is NaN if the value
    had to be held at its bound, or if there is no minimum to take errors from.

    Attributes:
        correlation: A row and a column for each of the `names`. They are NaN for an
            entry that has no finite error.
        converged: Whether the fit is at a minimum: a Newton step would move it by less
            than a tenth of a standard error.
        cost: The sum of the squared residuals, or the negative log-likelihood.
        dof: The number of residuals, less the number of values that they determine.
            It is `None` for a likelihood.
        reduced_chi2: `cost / dof`. It is NaN for a likelihood.
    """

    correlation: AnyArray
    converged: AnyArray
    cost: AnyArray
    dof: AnyArray | None
    reduced_chi2: AnyArray
    # These have an item for each of the `names`, whose order a dict would lose in jit.
    _values: Array
    _stderr: Array
    _at_bound: Array
    _is_entangled: Array
    _intervals: Array | None  # with the lower and the upper ends as two rows
    _is_coarse: Array
    _build: Builder[_T]
    _point: Array
    _covariance: Covariance
    _confidence: float | None = eqx.field(static=True)
    _eps: float = eqx.field(static=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded(state) if "_spread" in state else state)

    def _for_each_fit(self, function: Callable[["Uncertainty[_T]"], _R]) -> _R:
        for _ in self.converged.shape:
            function = eqx.filter_vmap(function)
        return function(self)

    @property
    def ok(self) -> AnyArray:
        """Whether the fit has converged, with no value at a bound or undetermined."""
        is_finite = namespace(self._stderr).isfinite(self._stderr)
        return self.converged & (is_finite & ~self._at_bound).all(axis=-1)

    @property
    def model(self) -> _T:
        """The fitted model."""
        return self._for_each_fit(lambda fit: Coordinates(fit._build).model(fit._point))

    @property
    def names(self) -> list[str]:
        """A name such as `"k[1]"` for each free or tied entry, in the model's order."""
        return [entry.name for entry in Coordinates(self._build).entries()]

    @property
    def stderr(self) -> dict[str, AnyArray]:
        """The standard errors of each free or tied array, by its path in the model.

        They are 0 for the fixed entries of an array that is only partly free.
        """
        return Coordinates(self._build).by_path(self._stderr)

    @property
    def at_bound(self) -> dict[str, AnyArray]:
        """For the same arrays, which entries have reached a bound."""
        return Coordinates(self._build).by_path(self._at_bound)

    @property
    def interval(self) -> dict[str, tuple[AnyArray, AnyArray]]:
        """`(lower, upper)` for each array that `fit(profile=)` chose, by its path.

        Both are NaN for the entries of such an array that were not chosen.
        """
        if self._intervals is None:
            return {}
        coordinates = Coordinates(self._build)
        ends = np.moveaxis(on_host(self._intervals), -2, 0)
        lower, upper = (coordinates.by_path(end, np.nan) for end in ends)
        return {
            path: (lower[path][()], upper[path][()])
            for path in lower
            if not np.isnan(np.asarray(lower[path])).all()
        }

    @property
    def covariance(self) -> AnyArray:
        """A row and a column for each of the `names`.

        Outside jit it is a NumPy array of float64, since the square of an error may not
        fit float32.
        """
        both = self._stderr, self.correlation
        stderr, correlation = both if has_tracers(both) else on_host(both)
        with np.errstate(invalid="ignore"):
            products = stderr[..., :, None] * stderr[..., None, :]
            is_diagonal = np.eye(stderr.shape[-1], dtype=bool)
            needs_none = np.broadcast_to(is_diagonal, products.shape) | (products == 0)
            return namespace(stderr).where(needs_none, products, correlation * products)

    def propagate(self, function: Callable[[_T], _R], /) -> tuple[_R, _R]:
        """Give the value and the standard error of any function of the model.

        The error is that of a linear approximation. For a batch, the function is mapped
        over the fits.

        Args:
            function: Takes one model, and gives a real array or a tree of them.

        Examples:
            >>> y = jnp.array([4.9, 5.3, 5.0, 4.8])
            >>> params, build = jarp.parameters({"side": y.mean()})
            >>> fit = jarp.uncertainty(build, params, residuals=lambda m: m["side"] - y)
            >>> area, stderr = fit.propagate(lambda m: m["side"] ** 2)
            >>> print(f"{area:.1f} ± {stderr:.1f}")
            25.0 ± 1.1
        """

        def each(fit: Uncertainty[_T]) -> tuple[_R, _R]:
            return fit._propagate(function)

        if self.converged.ndim:  # one program, where `vmap` would run each operation
            return jax.jit(lambda fits: fits._for_each_fit(each))(self)
        return each(self)

    def _propagate(self, function: Callable[[_T], _R]) -> tuple[_R, _R]:
        coordinates = Coordinates(self._build)

        @jax.jit
        def of_point(point: Array) -> PyTree:
            result = function(coordinates.model(point))
            # A function that forgot its `return` gives no leaves, so refuse its `None`.
            return jax.tree.map(_real_array, result, is_leaf=lambda _: result is None)

        @jax.jit
        def differentiate(point: Array) -> tuple[PyTree, Array, Array]:
            def flat(point: Array) -> Array:
                return coordinates.join(jax.tree.leaves(of_point(point)))

            values, steps = of_point(point), step_sizes(point, coordinates.dtype)
            size = sum(value.size for value in jax.tree.leaves(values))
            return values, changes_along(flat, point, jnp.diag(steps), size)[1], steps

        values, *derivatives = differentiate(self._point)
        inputs = self._covariance, *derivatives
        inputs = jax.tree.map(jnp.asarray, inputs) if is_tracing() else on_host(inputs)
        covariance, rows, steps = inputs
        with np.errstate(all="ignore"):
            stderr = propagate(covariance, rows, steps, self._eps).stderr
        xp, (leaves, treedef) = namespace(stderr), jax.tree.flatten(values)
        pieces = xp.split(stderr, np.cumsum([leaf.size for leaf in leaves])[:-1])
        errors = [
            # The logarithm of a negative number has a derivative, but no error.
            xp.where(xp.isnan(xp.asarray(leaf)), np.nan, piece.reshape(leaf.shape))
            for piece, leaf in zip(pieces, leaves, strict=True)
        ]
        return values, treedef.unflatten(errors)

    def to_dict(self) -> dict[str, Sequence[Any]]:
        """Give the results as columns for `pandas.DataFrame`, unrounded.

        One fit has a row for each of the `names`, with the columns `name`, `value`,
        `stderr`, `at_bound`, `converged` and `ok`, and `lower` and `upper` if it has
        intervals. A batch has a row for each fit. Its columns are `ok`, `converged`
        and `reduced_chi2`, and for each name such as `k`, the three columns `k`,
        `k.stderr` and `k.at_bound`.
        """
        return Report(self).to_dict()

    def __repr__(self) -> str:
        if not has_values(self):
            return f"Uncertainty({len(self.names):,} entries, without values)"
        return Report(self).text()

    def _repr_html_(self) -> str | None:
        return Report(self).html() if has_values(self) else None


def _real_array(value: object) -> Array:
    is_numbers = eqx.is_array(value) or isinstance(value, float)
    if is_numbers and jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return jnp.asarray(value)
    raise TypeError(
        f"propagate takes a function that gives real floating arrays; got "
        f"{described(value)}. Of a complex value, give the real and imaginary parts."
    )


def result_of(
    objective: Objective,
    best: Candidate,
    intervals: Array | None = None,
    confidence: float | None = None,
) -> Uncertainty[Any]:
    point, analysis, entries = best
    xp, coordinates, dof = namespace(point), objective.coordinates, analysis.dof
    if not objective.is_traced and entries.breaks_a_tie:
        coordinates.arrays(point, checks_ties=True)  # raises, and names the tie
    with np.errstate(all="ignore"):
        errors = propagate(
            analysis.covariance, entries.rows, objective.steps(point), objective.eps
        )
        errors = errors._replace(
            stderr=xp.where(entries.is_stuck, np.nan, errors.stderr)
        )
        reduced_chi2 = xp.full((), np.nan, point.dtype)
        if dof is not None:
            ratio = analysis.cost / dof.astype(point.dtype)
            reduced_chi2 = xp.where(dof > 0, ratio, reduced_chi2)
        return Uncertainty(
            correlation=errors.correlation(),
            converged=analysis.converged & ~entries.breaks_a_tie,
            cost=analysis.cost[()],
            dof=None if dof is None else dof[()],
            reduced_chi2=reduced_chi2[()],
            _values=entries.values,
            _stderr=errors.stderr,
            _at_bound=errors.at_bound | entries.is_stuck,
            _is_entangled=errors.is_entangled,
            _intervals=intervals,
            _is_coarse=analysis.is_coarse,
            _build=coordinates.build,
            _point=point.astype(coordinates.dtype),
            _covariance=analysis.covariance,
            _confidence=confidence,
            _eps=objective.eps,
        )
