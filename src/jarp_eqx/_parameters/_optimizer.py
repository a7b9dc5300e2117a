"""`optimizer`: an optax transformation that honours what a model declares."""

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from jarp_eqx._internals import gradients_of_optax_wrapper
from jarp_eqx._parameters._parameters import Plan, checked_start, plan_parameters
from jarp_eqx._parameters._unconstrained import Unconstrained
from jarp_eqx._partition._arrays import has_tracers, is_lookalike
from jarp_eqx._paths._parts import leaf_parts, marked_fields, never, parts, shown
from jarp_eqx._paths._passed_over import reusable
from jarp_eqx._paths._rules import IN_OPTIMIZER, ByRule
from jarp_eqx._paths._selection import Selection, is_inexact_array, is_inexact_leaf
from jarp_eqx._text import noting

if TYPE_CHECKING:
    import optax

_TIES_SEE_THE_MODEL = (
    "If a tie's function reads more than arrays, give init and update the whole model, "
    "without eqx.filter."
)
_INNER_SEES_THE_MODEL = (
    "Inside jarp.optimizer, masks and labels get a tree of the model's form, with None "
    "for each array that is fixed or tied, as jarp.tree.mask and label expect."
)
_STATE_MUST_FIT = (
    "The state must come from the init of this jarp.optimizer. After changing what is "
    "trained, or a static field, call init again. If a Python float has no gradient, "
    "give init eqx.filter(model, eqx.is_array). For a state that jarp-eqx 0.2.0 saved, "
    'see "Resume a run of 0.2.0" in docs/training.md.'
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
    any optax optimiser does. `update` needs the model as its third argument. For a
    model with no marker and no option, it is the same as `inner`, bit for bit, except
    that integer arrays and keys are always fixed.

    `inner` sees a tree of the model's form, so its masks and labels mean what they did,
    and the state is its own. That tree has `None` for each array that is fixed or tied,
    and the unconstrained value of each that has a bound, scale or transform. Put
    everything else that changes updates, such as clipping or weight decay, inside too.

    Args:
        inner: Any optax transformation. One that calls the loss itself, as a line
            search does, or `lookahead`, takes only a model that declares nothing.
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
    select, exclude = reusable(select), reusable(exclude)
    options = {"bounds": bounds, "scale": scale, "transform": transform, "tie": tie}
    selects_all = isinstance(select, str) and select == "**"
    excludes_none = isinstance(exclude, tuple | list) and not exclude
    has_options = not (selects_all and excludes_none) or any(options.values())

    def plan_for(model: PyTree) -> Plan:
        if IN_OPTIMIZER.get():  # bounds would apply to unconstrained values
            raise ValueError("One jarp.optimizer lies in another. Keep the outer one.")
        return plan_parameters(
            model, select=select, exclude=exclude, caller="optimizer", **options
        )

    def init(params: PyTree) -> PyTree:
        if not (has_options or _declares_something(params)):
            with _running_inner(_INNER_SEES_THE_MODEL):
                return wrapped.init(_filtered(params, params))
        with noting(_TIES_SEE_THE_MODEL) if tie else contextlib.nullcontext():
            plan = plan_for(params)
            _check_start(plan)
        raw = Unconstrained(plan)
        with _running_inner(_INNER_SEES_THE_MODEL, raw.mapped):
            state = wrapped.init(raw.tree(raw.values))
        _refuse_unsupported(state)
        return state

    # The arguments have optax's names: `updates` are the gradients, `params` the model.
    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        is_declared = has_options or _declares_something((params, updates))
        if not is_declared and _is_floating(updates):  # not so with `allow_int=True`
            with _running_inner(_STATE_MUST_FIT):
                params = _filtered(params, updates)
                return wrapped.update(updates, state, params, **extra_args)
        if params is None:
            raise ValueError(
                "jarp.optimizer needs the model, since the fields say what may move. "
                "Call optim.update(grads, state, model)."
            )
        for name, value in extra_args.items():
            # Solvers pass `value_fn=` to any optimiser, and most never call it.
            if callable(value) and type(value) is not type(params):
                extra_args[name] = functools.partial(_refuse_call, name)
        raw = Unconstrained(plan_for(params))
        grads = raw.tree(raw.gradients(_by_path(updates)))
        with _running_inner(_STATE_MUST_FIT, raw.mapped):
            steps, new = wrapped.update(
                grads, state, raw.tree(raw.values), **extra_args
            )
            steps = _by_path(steps)
            _require_every_step(steps, raw.values)
            _require_same_shapes(steps, raw.values, "step")
            if raw.masks:  # a state for the free entries alone may broadcast
                _require_same_shapes(_by_path(new), _by_path(state), "state")
        result = raw.tree(raw.updates(steps))
        _refuse_outer_wrapper(result)
        return result, new

    return optax.GradientTransformationExtraArgs(init, update)


@contextlib.contextmanager
def _running_inner(note: str, mapped: Container[str] = ()) -> Iterator[None]:
    """Tell `mask` and `label` what they get, and add a note to any error."""
    token = IN_OPTIMIZER.set(IN_OPTIMIZER.get() or mapped)
    try:
        with noting(note):
            yield
    finally:
        IN_OPTIMIZER.reset(token)


def _declares_something(model: PyTree) -> bool:
    """Whether a marker has a say in how some leaf is trained, or one may be refused."""
    all_parts = parts(model, opens=never)
    for leaf in leaf_parts(all_parts):
        if is_lookalike(type(leaf.value)):
            return True
        is_integer = leaf.is_array and not is_inexact_array(leaf.value)
        fields = marked_fields(all_parts, leaf)
        if leaf.is_fixed or any(is_integer or x.constrains for _, x in fields):
            return True
    return False


def _is_floating(tree: PyTree) -> bool:
    return all(map(is_inexact_leaf, jax.tree.leaves(tree)))


def _filtered(model: PyTree, grads: PyTree) -> PyTree:
    """A model that `jax.grad` takes stays as it is, with its Python floats.

    Of any other, optax can take only what `eqx.filter_grad` gives gradients for.
    """
    has_all_gradients = len(jax.tree.leaves(model)) == len(jax.tree.leaves(grads))
    is_taken = _is_floating(model) and has_all_gradients
    return model if is_taken else eqx.filter(model, is_inexact_array)


def _by_path(tree: PyTree) -> dict[str, Array]:
    return {x.path: x.value for x in parts(tree, opens=never) if x.is_array}


def _check_start(plan: Plan) -> None:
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
        # The state does not depend on these, so jit would drop their check.
        jax.debug.callback(lambda _: None, [u.sum() for u in checked])


def _refuse_unsupported(state: PyTree) -> None:
    """Raise for an optimiser that needs more than the values and their gradients."""
    import optax

    unsupported = (
        optax.ScaleByZoomLinesearchState,
        optax.ScaleByBacktrackingLinesearchState,
        optax.LookaheadState,
    )
    if any(isinstance(part.value, unsupported) for part in parts(state)):
        raise ValueError(
            f"optimizer takes no line search or lookahead. {_USE_PARAMETERS}"
        )


def _refuse_call(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise ValueError(
        f"optimizer: the inner optimiser called {name}= on unconstrained values, which "
        f"are not the model. {_USE_PARAMETERS}"
    )


def _refuse_outer_wrapper(updates: PyTree) -> None:
    """Raise now what would soon be optax's own error about two trees that differ."""
    grads = gradients_of_optax_wrapper()
    num_updates = len(jax.tree.leaves(updates))
    if grads is not None and len(jax.tree.leaves(grads)) < num_updates:
        raise ValueError(
            "optax.MultiSteps or apply_if_finite is outside jarp.optimizer, where it "
            "needs a gradient for every array, fixed ones too. To mend that, put it "
            "inside, as in jarp.optimizer(optax.MultiSteps(inner, 4))."
        )


def _require_every_step(steps: Container[str], values: Iterable[str]) -> None:
    for path in values:
        if path not in steps:
            raise ValueError(
                f"optimizer: the inner optimiser gave no update for {shown(path)}. To "
                "hold it fixed, name it in exclude=, or use optax.set_to_zero()."
            )


def _require_same_shapes(
    new: Mapping[str, Array], old: Mapping[str, Array], what: str
) -> None:
    """A state or gradients of other shapes may broadcast, and so go unnoticed."""
    for path, x in old.items():
        if path in new and new[path].shape != x.shape:
            raise ValueError(
                f"optimizer: the {what} for {shown(path)} has the shape "
                f"{new[path].shape}, where {x.shape} is needed. For an ensemble, map "
                "both init and update. Gradients for each example need an inner "
                "optimiser that combines them, as dpsgd does."
            )
