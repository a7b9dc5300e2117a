"""An `Uncertainty` as format 4 pickled it, and the way to today's."""

import collections
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from jarp_eqx._fitting._covariance import Covariance
from jarp_eqx._parameters._coordinates import Coordinates

Spread = collections.namedtuple("Spread", "units axes is_flat leaks noise is_held gaps")
Trials = collections.namedtuple("Trials", "starts tangents strays")


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `Uncertainty`, from those of format 4, which had no cost."""
    convert = _one_fit
    for _ in state["converged"].shape:
        convert = eqx.filter_vmap(convert)
    return convert(state)


def _one_fit(state: dict[str, Any]) -> dict[str, Any]:
    coordinates, spread = Coordinates(state["_build"]), state["_spread"]
    point, _ = coordinates.point_of(state["_best"])
    # Format 4 counts in steps of this size, and gave an idle coordinate a unit of one.
    size, smallest = abs(state["_point"]), jnp.finfo(point.dtype).tiny ** 0.5
    steps = jnp.where(size == 0, 1, jnp.maximum(size, smallest))
    num_flat = spread.is_flat.sum() - spread.is_held.sum()
    is_idle = jnp.isclose(spread.units, 1, 1e-6, 0) & (num_flat > 0)
    is_flat = spread.is_flat & (num_flat > is_idle.sum())
    covariance = Covariance(
        units=jnp.where(is_idle, 0, spread.units * steps),
        axes=jnp.where((spread.is_flat & ~is_flat)[None], 0, spread.axes),
        is_flat=is_flat,
        mixing=spread.leaks,
        noise=spread.noise,
        is_idle=is_idle,
        is_held=spread.is_held,
        at_bound=spread.is_held,
        gaps=spread.gaps * steps,
    )
    kept = "correlation", "converged", "reduced_chi2", "_stderr", "_at_bound", "_build"
    return {name: state[name] for name in kept} | {
        "cost": jnp.full((), jnp.nan, point.dtype),
        "dof": None,
        "_values": coordinates.entries_of(coordinates.arrays(point)),
        "_is_entangled": jnp.isinf(state["_stderr"]) & is_flat.any(),
        "_intervals": None,
        "_is_coarse": jnp.zeros((), bool),
        "_point": point,
        "_covariance": covariance,
        "_confidence": None,
        "_eps": coordinates.eps,
    }
