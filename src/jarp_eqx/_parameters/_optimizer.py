"""`optimizer`: an optax transformation of `params`, made into one of the model."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._constraints._maps import ValueMap, clip_inside, is_outside
from jarp_eqx._parameters._parameters import (
    Plan,
    checked_start,
    free_entries,
    plan_parameters,
)
from jarp_eqx._partition._arrays import has_tracers, is_complex, is_numeric
from jarp_eqx._paths._parts import never, parts, shown
from jarp_eqx._paths._rules import ByRule
from jarp_eqx._paths._selection import Selection, is_inexact_array
from jarp_eqx._text import noting

if TYPE_CHECKING:
    import optax

_SAME_OPTIONS = "jarp.optimizer gives the model and its options to jarp.parameters."
_TIES_SEE_THE_MODEL = (
    " If a tie's function reads more than arrays, give init and update the whole "
    "model, without eqx.filter."
)
_INNER_SEES_PARAMS = (
    "Inside jarp.optimizer, an optimiser sees the dict that jarp.parameters gives, and "
    "not the model. Give masks and labels as functions, as in lambda p: "
    'jarp.tree.mask(p, exclude="**.bias"). To choose by class, take paths = '
    "jarp.tree.find(model, ...), and give lambda p: {key: key in paths for key in p}."
)
_STATE_MUST_FIT = (
    "The state must come from the init of this jarp.optimizer, for a model with the "
    "same free arrays. After changing what is trained, call init again. For an "
    "ensemble, map both init and update."
)
_USE_PARAMETERS = (
    "Run this optimiser on the params of `params, build = jarp.parameters(model)`, "
    "with the loss of build(params)."
)


def optimizer(
    inner: "optax.GradientTransformation | optax.MultiSteps",
    /,
    *,
    select: Selection = "**",
    exclude: Selection = (),
    bounds: ByRule | None = None,
    scale: ByRule | None = None,
    transform: ByRule | None = None,
    tie: ByRule | None = None,
) -> "optax.GradientTransformationExtraArgs":
    """Make an optax optimiser honour fixed fields, bounds, transforms and ties.

    The result takes the model and its gradients, and gives updates for the model, as
    any optax optimiser does. `update` needs the model as its third argument.

    The inner optimiser sees the `params` of [`parameters`][jarp_eqx.parameters], so its
    masks and labels go by those keys, and the state is its own. Put everything else
    that changes updates, such as clipping or weight decay, inside too.

    Args:
        inner: Any optax transformation, except a line search or `lookahead`.
        select: As in `parameters`, like all the other options.
        exclude: What to hold fixed, besides the `trainable=False` fields.
        bounds: `{rule: (lower, upper)}`, in place of what the fields declare.
        scale: `{rule: size}`, a typical size for a value with no bound or transform.
        transform: `{rule: transform}`, in place of what the fields declare.
        tie: `{rule: source}`. A tied value follows its source from the first update on.

    Examples:
        >>> import optax
        >>> class Line(jarp.Module):
        ...     slope: Array = jarp.array(bounds=(0, None))
        ...     offset: Array = jarp.array(trainable=False)
        >>> line, optim = Line(1.0, 2.0), jarp.optimizer(optax.sgd(3.0))
        >>> grads = jax.grad(lambda line: line.slope + line.offset)(line)
        >>> updates, state = optim.update(grads, optim.init(line), line)
        >>> line = eqx.apply_updates(line, updates)
        >>> print(f"{line.slope:.3f} {line.offset}")
        0.050 2.0
    """
    import optax  # no dependency of ours, but the caller has it

    if isinstance(inner, optax.MultiSteps):
        methods: Any = inner  # they are annotated for its own kind of state
        inner = optax.GradientTransformationExtraArgs(methods.init, methods.update)
    if not isinstance(inner, optax.GradientTransformation):
        raise TypeError(
            "optimizer takes an optax transformation, such as optax.adam(1e-3); got a "
            f"{type(inner).__name__}."
        )
    wrapped = optax.with_extra_args_support(inner)
    # The rules are read on every step, and a generator would be empty the second time.
    select = list(select) if isinstance(select, Iterator) else select
    exclude = list(exclude) if isinstance(exclude, Iterator) else exclude

    def plan_for(model: PyTree) -> Plan:
        return plan_parameters(
            model,
            select=select,
            exclude=exclude,
            bounds=bounds,
            scale=scale,
            transform=transform,
            tie=tie,
        )

    def init(params: PyTree) -> PyTree:
        note = _SAME_OPTIONS + _TIES_SEE_THE_MODEL if tie else _SAME_OPTIONS
        with noting(note):
            start = _checked_start(plan_for(params))
        with noting(_INNER_SEES_PARAMS):
            state = wrapped.init(start)
        _refuse_unsupported(state)
        return state

    # The arguments have optax's names: `updates` are the gradients, `params` the model.
    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        if params is None:
            raise ValueError(
                "jarp.optimizer needs the model, since the fields say what may move. "
                "Call optim.update(grads, state, model)."
            )
        for name, value in extra_args.items():
            if callable(value):
                raise ValueError(
                    f"optimizer cannot pass on the function {name}=, which would be "
                    f"called without the model. {_USE_PARAMETERS}"
                )
        plan = plan_for(params)
        raw = _nearest_params(plan)
        raw_grads = _pull_back(plan, raw, updates)
        with noting(_STATE_MUST_FIT, ValueError):
            steps, state = wrapped.update(raw_grads, state, raw, **extra_args)
            _require_same_shapes(steps, raw)
        return _model_updates(plan, raw, steps), state

    return optax.GradientTransformationExtraArgs(init, update)


def _refuse_unsupported(state: PyTree) -> None:
    """Raise for an optimiser that needs more than a dict of values and of gradients."""
    import optax

    names = {
        optax.ScaleByZoomLinesearchState: "a line search",
        optax.ScaleByBacktrackingLinesearchState: "a line search",
        optax.LookaheadState: "lookahead",
    }
    for node in jax.tree.leaves(state, is_leaf=lambda x: type(x) in names):
        if name := names.get(type(node)):
            raise ValueError(f"optimizer cannot wrap {name}. {_USE_PARAMETERS}")


def _require_same_shapes(steps: PyTree, params: Mapping[str, Array]) -> None:
    """A state for other shapes may broadcast, and would then reshape the model."""
    for key, u in params.items():
        if jnp.shape(steps[key]) != u.shape:
            raise ValueError(
                f"optimizer: the step for {key} has the shape {jnp.shape(steps[key])}, "
                f"but the value has {u.shape}."
            )


def _checked_start(plan: Plan) -> dict[str, Array]:
    recipe = plan.build._recipe
    for path in recipe.origins:
        if not is_inexact_array(plan.arrays[path]):
            raise ValueError(
                f"optimizer: {shown(path)} is tied, but no update can be added to an "
                f"array of {plan.arrays[path].dtype}. End tie= with {{{path!r}: None}}."
            )
    params = checked_start(plan)
    checked = [params[key] for path, key in recipe.keys.items() if key != path]
    if has_tracers(checked):
        # A state seldom depends on the values, so jit would drop their check.
        jax.debug.callback(lambda _: None, [u.sum() for u in checked])
    return params


# The exponential of this is near the end of what float32 holds.
_FAR = 80.0


def _nearest_params(plan: Plan) -> dict[str, Array]:
    """The `params` of the model as it is now. They are finite even on a bound."""
    recipe, params = plan.build._recipe, {}
    for path, key in recipe.keys.items():
        x = free_entries(plan.arrays[path], recipe.masks.get(path), path)
        value_map = plan.build._maps.get(path)
        params[key] = x if value_map is None else _nearest_raw(x, value_map)
    return params


def _nearest_raw(x: Array, value_map: ValueMap) -> Array:
    if value_map.transform is not None:
        return jnp.nan_to_num(value_map.inverse(x), posinf=_FAR, neginf=-_FAR)
    bounds = value_map.bounds
    return value_map.inverse(x if bounds is None else clip_inside(x, bounds))


def _pull_back(plan: Plan, params: dict[str, Array], grads: PyTree) -> dict[str, Array]:
    """The gradients for `params`, from those for the model."""
    build, recipe = plan.build, plan.build._recipe
    grad_at = {x.path: x.value for x in parts(grads, opens=never) if x.is_array}
    moving = [*recipe.keys, *recipe.origins]

    def natural(params: dict[str, Array]) -> list[Array]:
        values = build._with_ties(build._untied(params), checks_values=False)
        return [values[path] for path in moving]

    values, pull_back = jax.vjp(natural, params)
    cotangents = []
    for path, x in zip(moving, values, strict=True):
        if path not in grad_at:
            raise ValueError(
                f"optimizer: {shown(path)} is trained, but has no gradient. Call "
                "update(grads, state, model) with the gradients of that model. If "
                "select= names a fixed field, take them with eqx.filter_grad, since "
                "jarp.filter_grad skips it. If it names a Python float, make that an "
                "array."
            )
        if grad_at[path].shape != x.shape:
            raise ValueError(
                f"optimizer: the gradient of {shown(path)} has the shape "
                f"{grad_at[path].shape}, but the value has {x.shape}. Average the "
                "gradients of a batch, or map update over the models of an ensemble."
            )
        cotangents.append(jnp.asarray(grad_at[path], x.dtype))
    return pull_back(cotangents)[0]


def _model_updates(plan: Plan, params: Mapping[str, Array], steps: PyTree) -> PyTree:
    """What to add to the model, so that it becomes `build(params + steps)`."""
    build, recipe = plan.build, plan.build._recipe
    updates = {path: _no_change(x) for path, x in build._fixed.items()}
    copied = set(recipe.origins.values())
    for path, key in recipe.keys.items():
        mask = recipe.masks.get(path)
        x = free_entries(plan.arrays[path], mask, path)
        update = _free_update(x, params[key], steps[key], build._maps.get(path))
        if path in copied and path not in build._maps:
            # XLA may fuse the step into the addition here, but not in a tied copy.
            # An update that adds without rounding gives the two the same result.
            update = _difference(x + update, x, False, update == 0)
        updates[path] = update if mask is None else mask.put(update, updates[path])
    if recipe.ties:
        updates |= _tied_updates(plan, updates)
    arrays = [updates[path] for path in recipe.arrays]
    nothing = [None] * len(recipe.model.metadata)
    return recipe.model.unflatten(recipe.model.roles.interleave((*arrays, *nothing)))


def _no_change(x: Any) -> Any:
    """An update that keeps every bit. `optax.apply_updates` cannot add a `None`."""
    if isinstance(x, jax.Ref) or not is_numeric(x.dtype):
        return None
    zeros = jnp.zeros_like(x) if isinstance(x, jax.Array) else np.zeros_like(x)
    return -zeros if is_inexact_array(x) else zeros  # adding 0.0 would change a -0.0


def _free_update(x: Array, u: Array, step: Array, value_map: ValueMap | None) -> Array:
    if value_map is None:
        return step.astype(x.dtype)
    moved = u + step.astype(u.dtype)
    must_return = value_map.bounds is not None and is_outside(x, value_map.bounds)
    target = value_map(moved).astype(x.dtype)
    # The way there and back may round, so a value without a step is left alone.
    if value_map.transform is None:
        stays = (moved == u) & jnp.logical_not(must_return)
    else:
        # A value that was edited out of the transform's range does not come back.
        comes_back = jnp.allclose(target, x, rtol=0.05, atol=1e-3)
        stays = (moved == u).all() & comes_back
    return _difference(target, x, must_return, stays)


def _tied_updates(plan: Plan, updates: Mapping[str, Array]) -> dict[str, Array]:
    build, recipe = plan.build, plan.build._recipe
    now = {
        p: free_entries(plan.arrays[p], None, p)
        for p in [*recipe.keys, *recipe.origins]
    }
    moved = {path: now[path] + updates[path] for path in recipe.keys}
    targets, tied = build._with_ties(build._fixed | moved), {}
    for path, origin in recipe.origins.items():
        must_return = _breaks_bounds(plan, path, now[path])
        update = _difference(targets[path], now[path], must_return, False)
        if origin != path and origin in now and now[origin].dtype == update.dtype:
            # The very same update keeps a copy equal to its origin, bit for bit.
            shared = tied[origin] if origin in tied else updates[origin]
            update = jnp.where(now[path] == now[origin], shared, update)
        tied[path] = update
    return tied


def _breaks_bounds(plan: Plan, path: str, x: Array) -> Array | bool:
    """Which entries of a tied array are outside the bounds that hold for it."""
    maps, recipe = plan.build._maps, plan.build._recipe
    owner = path if path in maps else recipe.origins[path]
    if owner not in maps or (bounds := maps[owner].bounds) is None:
        return False
    if (mask := recipe.masks.get(owner)) is None:
        return is_outside(x, bounds)
    return mask.put(is_outside(mask.take(x), bounds), jnp.zeros_like(x, bool))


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
