"""One step of `optimizer`: from a model to its unconstrained values, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._constraints._maps import ValueMap, clip_inside, is_outside
from jarp_eqx._parameters._parameters import Plan, free_entries
from jarp_eqx._partition._arrays import is_complex, is_numeric
from jarp_eqx._paths._entries import EntryMask
from jarp_eqx._paths._parts import shown
from jarp_eqx._paths._selection import is_inexact_array


class Unconstrained:
    """A model's free arrays as the inner optimiser sees them. Each dict goes by path.

    It differs from `params` in that an array that is partly free keeps its shape.

    Attributes:
        values: The unconstrained value of each free array. It is finite on a bound too.
        masks: The free entries of each array that is only partly free.
        maps: The map of each array that has one, for all of its entries.
        mapped: The paths of the free arrays that have a map.
    """

    def __init__(self, plan: Plan) -> None:
        self._build, self._recipe = plan.build, plan.build._recipe
        self.masks = self._recipe.masks
        self.maps = {
            path: _for_whole_array(value_map, self.masks.get(path))
            for path, value_map in plan.build._maps.items()
        }
        moving = [*self._recipe.params, *self._recipe.origins]
        self._now = {p: _as_array(plan.arrays[p], p) for p in moving}
        self.values = {
            path: _nearest_raw(self._now[path], self.maps.get(path))
            for path in self._recipe.params
        }
        self.mapped = self.maps.keys() & self.values.keys()

    def tree(self, by_path: Mapping[str, Any]) -> PyTree:
        """A tree of the model's form, with `None` for every other leaf."""
        model = self._recipe.model
        arrays = map(by_path.get, self._recipe.arrays)
        nothing = [None] * len(model.metadata)
        return model.unflatten(model.roles.interleave((*arrays, *nothing)))

    def _where_free(self, path: str, free: Any, fixed: Any) -> Array:
        mask = self.masks.get(path)
        return free if mask is None else jnp.where(mask.compact, free, fixed)

    def _natural(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """The natural value of each array that is tied, or, unrounded, that is free."""
        free, untied = {}, dict(self._build._fixed)
        for path, u in values.items():
            if path in self.maps:  # a NaN in a fixed entry must not reach the gradient
                u = self.maps[path](self._where_free(path, u, 0))
            free[path] = self._where_free(path, u, self._now[path])
            untied[path] = free[path].astype(self._now[path].dtype)
        every = self._build._with_ties(untied, checks_values=False)
        return free | {path: every[path] for path in self._recipe.origins}

    def gradients(self, grads: Mapping[str, Array]) -> dict[str, Array]:
        """The gradients for `values`, from those for the model.

        They may have one more axis in front, for the examples that `dpsgd` clips.
        """
        if missing := [path for path in self._now if path not in grads]:
            raise ValueError(
                f"optimizer: {shown(missing[0])} is trained, but has no gradient. Call "
                "update(grads, state, model) with the gradients of that model. If "
                "select= names a fixed field, take them with eqx.filter_grad, since "
                "jarp.filter_grad skips it. If it names a Python float, make that an "
                "array."
            )
        by_example = all(grads[path].ndim > x.ndim for path, x in self._now.items())
        for path, x in self._now.items():
            if grads[path].shape[by_example:] != x.shape:
                raise ValueError(
                    f"optimizer: the gradient of {shown(path)} has the shape "
                    f"{grads[path].shape}, but the value has {x.shape}."
                )
        # Float32 gradients of a bfloat16 array keep their digits, as in plain optax.
        wide = {
            p: u.astype(jnp.result_type(u, grads[p])) for p, u in self.values.items()
        }
        natural, pull_back = jax.vjp(self._natural, wide)
        # optax takes the conjugate of JAX's gradient, and `vjp` takes JAX's own.
        given = {p: jnp.asarray(grads[p], x.dtype).conj() for p, x in natural.items()}
        (pulled,) = (jax.vmap(pull_back) if by_example else pull_back)(given)
        return {path: gradient.conj() for path, gradient in pulled.items()}

    def updates(self, steps: Mapping[str, Array]) -> dict[str, Array]:
        """What to add to the model, so that `values` move by these steps."""
        updates = {path: _no_change(x) for path, x in self._build._fixed.items()}
        copied = set(self._recipe.origins.values())
        for path, u in self.values.items():
            x, update = self._now[path], steps[path].astype(u.dtype)
            if value_map := self.maps.get(path):
                # jit traces arrays of one type once, but would keep a transform alive.
                run = _mapped_update if value_map.transform else _mapped_update_compiled
                update = run(x, u, update, value_map)
            elif path in copied:
                # XLA may fuse the step into the addition here, but not in a tied copy.
                # An update that adds without rounding gives the two the same result.
                update = _difference(x + update, x, False, update == 0)
            updates[path] = self._where_free(path, update, updates.get(path))
        return updates | self._tied_updates(updates) if copied else updates

    def _tied_updates(self, updates: Mapping[str, Array]) -> dict[str, Array]:
        now = self._now
        moved = {path: now[path] + updates[path] for path in self.values}
        targets, tied = self._build._with_ties(self._build._fixed | moved), {}
        for path, origin in self._recipe.origins.items():
            owner, must_return = path if path in self.maps else origin, False
            if owner in self.maps and (bounds := self.maps[owner].bounds):
                outside = is_outside(now[path], bounds)
                must_return = self._where_free(owner, outside, False)
            update = _difference(targets[path], now[path], must_return, False)
            if origin != path and origin in now and now[origin].dtype == update.dtype:
                # The very same update keeps a copy equal to its origin, bit for bit.
                shared = tied[origin] if origin in tied else updates[origin]
                update = jnp.where(now[path] == now[origin], shared, update)
            tied[path] = update
        return tied


def _as_array(x: Any, path: str) -> Array:
    """`init` may get only the shapes of a model, to make a template for loading."""
    is_abstract = isinstance(x, jax.ShapeDtypeStruct)
    return jnp.zeros_like(x) if is_abstract else free_entries(x, None, path)


def _for_whole_array(value_map: ValueMap, mask: EntryMask | None) -> ValueMap:
    """Spread the map of the free entries over the array. The others get any bounds."""
    if mask is None:
        return value_map

    def spread(side: Array) -> Array:
        if side.size == 1:
            return side.reshape((1,) * len(mask.shape))
        return mask.put(side, jnp.full(mask.shape, side[0]))

    return jax.tree.map(spread, value_map)


# The exponential of this is near the end of what float32 holds.
_FAR = 80.0


def _nearest_raw(x: Array, value_map: ValueMap | None) -> Array:
    if value_map is None:
        return x
    if value_map.transform is not None:
        return jnp.nan_to_num(value_map.inverse(x), posinf=_FAR, neginf=-_FAR)
    bounds = value_map.bounds
    return value_map.inverse(x if bounds is None else clip_inside(x, bounds))


def _no_change(x: Any) -> Any:
    """An update that keeps every bit. `optax.apply_updates` cannot add a `None`."""
    if isinstance(x, jax.Ref) or not is_numeric(x.dtype):
        return None
    zeros = jnp.zeros_like(x) if isinstance(x, jax.Array) else np.zeros_like(x)
    return -zeros if is_inexact_array(x) else zeros  # adding 0.0 would change a -0.0


def _mapped_update(x: Array, u: Array, step: Array, value_map: ValueMap) -> Array:
    moved = u + step
    must_return = value_map.bounds is not None and is_outside(x, value_map.bounds)
    target = value_map(moved).astype(x.dtype)
    # The way there and back may round, so a value without a step is left alone.
    if value_map.transform is None:
        stays = (moved == u) & jnp.logical_not(must_return)
    else:
        # A value that was edited out of the transform's range does not come back.
        comes_back = jnp.allclose(target, x, rtol=0.05, atol=1e-3)
        stays = (moved == u).all() & comes_back
    if (value_map.bounds or value_map.transform) and not is_complex(x.dtype):
        target += _least_move(*jax.lax.stop_gradient((target, x, u, step, value_map)))
    return _difference(target, x, must_return, stays)


_mapped_update_compiled = jax.jit(_mapped_update)


def _least_move(
    target: Array, x: Array, u: Array, step: Array, value_map: ValueMap
) -> Array:
    """What to add to the target, so that a step moves `x` by one float at least.

    A map is flat near a bound, where a step would be rounded off every time, and the
    value could never return. A step that is below the dtype's precision is still lost,
    as it is for an array without bounds.
    """
    size, direction, info = jnp.abs(step), jnp.sign(step), jnp.finfo(x.dtype)
    if value_map.transform is not None:  # it may mix the entries, or reverse them
        size = size.max(initial=info.tiny)
        direction = jnp.sign(value_map(u + step / size) - value_map(u))
    nearest = jnp.nextafter(x, direction.astype(x.dtype) * info.max)
    is_rounding = jnp.abs(target - x) <= 4 * info.eps * jnp.abs(x)
    is_behind = (direction != 0) & (jnp.sign(target - x) != direction)
    is_lost = is_rounding & is_behind & (size >= info.eps)
    if value_map.bounds is None:
        is_lost &= jnp.isfinite(value_map.inverse(jnp.where(is_lost, nearest, x))).all()
    else:
        nearest = clip_inside(nearest, value_map.bounds).astype(x.dtype)
    return jnp.where(is_lost, nearest - target, 0)


@jax.custom_jvp
def _difference(
    target: Array, x: Array, must_return: Array | bool, stays: Array | bool
) -> Array:
    """`target - x`, rounded so that adding it to `x` does not pass the target.

    The target may lie right next to a bound. Where `x` itself is outside its bounds, it
    `must_return`, and the rounding goes the other way. Where it `stays`, the target is
    only `x` with a rounding error.
    """
    difference = target - x
    if not is_complex(x.dtype):
        # Floats within a factor of two of each other subtract without rounding.
        is_exact = jnp.abs(difference) <= jnp.minimum(jnp.abs(x), jnp.abs(target))
        toward = jnp.where(must_return, 2 * difference, 0)
        difference = jnp.where(is_exact, difference, jnp.nextafter(difference, toward))
    return jnp.where(stays, _no_change(x), difference)


# Meta-learning differentiates a step, and the rounding must not hide its slope.
_difference.defjvps(lambda slope, *_: slope, lambda slope, *_: -slope, None, None)
