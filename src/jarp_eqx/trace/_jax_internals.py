"""The reads of JAX's names, private state and stack frames that only the tools need.

As in the core's `_internals.py`, each function says which detail it relies on, and the
tests hold each against the oldest and the newest supported JAX.
"""

import itertools
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.core
from jax.extend.core import (
    Effect,
    Jaxpr,
    JaxprEqn,
    Primitive,
    jaxprs_in_params,
)

from jarp_eqx._internals import (
    EVALUATING,
    STAGING,
    is_our_trace,
    is_staging,
    stack_frames,
)


def _is_of_jax(frame: types.FrameType) -> bool:
    """Whether JAX's code runs in a frame. A user's function may have any name."""
    return frame.f_globals.get("__name__", "").startswith("jax.")


# JAX's traces


def transforms_values(trace: jax.core.Trace) -> bool:
    """Whether a trace is one of `grad`, `vmap` and the like, and not `jit` or eager."""
    return type(trace).__name__ not in (EVALUATING, STAGING) and not is_our_trace(trace)


def is_folding_constants() -> bool:
    """Whether `jax.ensure_compile_time_eval` is at work inside a traced function."""
    return jax.config.eager_constant_folding and is_staging()  # pyright: ignore[reportAttributeAccessIssue]


def trace_methods() -> dict[str, str]:
    """The methods that JAX calls on a trace, each with the construct that it is for.

    They differ between versions, so they are read from the base class.
    """
    prefixes = "process_", "stage_", "cur_"
    names = (name for name in vars(jax.core.Trace) if name.startswith(prefixes))
    return {name: name.removeprefix("process_") for name in names}


def copy_trace_settings(trace: jax.core.Trace, source: jax.core.Trace) -> None:
    """Make JAX expand for `trace` the operations that it expands for `source`.

    The constructor of a trace has no argument for that setting.
    """
    trace.requires_low = source.requires_low


# JAX's programs, as the trace tools read and write them


def donates(params: Mapping[str, Any]) -> bool:
    """Whether a call gives up an operand's buffer, which only a parameter shows."""
    return any(params.get("donated_invars", ()))


def scope_names(equation: JaxprEqn) -> list[str]:
    """The name objects that were passed to the `jax.named_scope`s around an equation.

    JAX's public view of them is one joined string.
    """
    return [scope.name for scope in equation.source_info.name_stack.stack]


def inner_programs(
    primitive: Primitive, params: dict[str, Any]
) -> tuple[str, list[Jaxpr]]:
    """The name of an equation's construct, and the programs inside it.

    JAX's "hijax" operations, such as `custom_root`, share one primitive, and hide their
    programs in an object.
    """
    if params.keys() != {"_prim"}:
        return primitive.name, list(jaxprs_in_params(params))
    operation = params["_prim"]
    own_params = {
        key: value.jaxpr if isinstance(value, jax.stages.Traced) else value
        for key, value in getattr(operation, "params", {}).items()
    }
    return type(operation).__name__, list(jaxprs_in_params(own_params))


_CONSTRUCTS = {
    "cond": "`cond` or `switch`",
    "while": "`while_loop`, or a `fori_loop` with traced bounds",
    "custom_jvp_call": "`custom_jvp_call`, a function with a custom derivative",
    "custom_vjp_call": "`custom_vjp_call`, a function with a custom derivative",
    "CustomJVPTraced": "`custom_jvp`, a function with a custom derivative",
    "CustomVJPTraced": "`custom_vjp`, a function with a custom derivative",
    "CustomRoot": "`custom_root`, a function with a custom derivative",
}


def construct_text(name: str) -> str:
    """What a user wrote to get this primitive. A new name is shown as it is."""
    return _CONSTRUCTS.get(name, f"`{name}`")


def _effect_of(callback: Callable[..., object], *args: None, ordered: bool) -> Effect:
    with jax.core.eval_context():
        program = jax.make_jaxpr(lambda: callback(lambda: None, *args, ordered=ordered))
        (effect,) = program().effects
    return effect


def checkpoint_effects() -> tuple[Effect, Effect]:
    """An ordered effect, and an unordered one that batched control flow refuses.

    Only JAX's own effects are allowed in every transform, and it exports none, so we
    take those of its callbacks.
    """
    from jax.experimental import io_callback

    ordered = _effect_of(jax.debug.callback, ordered=True)
    unordered = _effect_of(jax.debug.callback, ordered=False)
    io = _effect_of(io_callback, None, ordered=False)

    class NoBatchedPredicate(type(unordered)):
        """An effect that makes `vmap` refuse to run code for elements that skip it.

        `vmap` turns a `cond` into all its branches, and leaves no sign that it did.
        It refuses a branch or a loop that has the IO effect, but remat refuses that
        effect too. `vmap` tests by equality and remat by type, so this effect passes
        for IO only in `vmap`.
        """

        def __eq__(self, other: object) -> bool:
            if other is not io:
                return other is self
            # The rule for `cond` asks, from a generator, even if every element takes
            # the same branch. Such a `cond` stays a `cond`, so let it pass.
            rule = sys._getframe(2)
            is_cond = _is_of_jax(rule) and rule.f_code.co_name == "_cond_batching_rule"
            return not (is_cond and rule.f_locals["index_dim"] is None)

        def __hash__(self) -> int:
            return hash(io)

    return ordered, NoBatchedPredicate()


_REFUSALS = {
    "devices": r".*more than 1 device.*OrderedDebug",
    "while_loop": r"Unordered IO effects not supported in while_loop",
    "composite": r"<.*OrderedDebugEffect object",  # the text of a `KeyError`
    "cond": r".*IO effects? not supported in .*cond",
}


def refused_by(error: Exception) -> str | None:
    """What made JAX refuse a checkpoint's effect, if that is what an error is about.

    Only the message tells. If JAX rewords it, the user gets JAX's error, not ours.
    """
    for construct, words in _REFUSALS.items():
        if re.match(words, str(error)):
            return construct
    return None


def option_that_loses_checkpoints() -> str | None:
    """An experimental option that is on, and under which JAX drops or repeats effects.

    The new `scan` drops them. The new remat runs them twice under differentiation.
    """
    options = ["jax_scan3", "jax_remat3"]
    if jax.__version_info__ < (0, 12):
        options.append("jax_custom_vjp3")
    return next((name for name in options if getattr(jax.config, name, False)), None)


# JAX calls the same rule of a primitive for several purposes, and only the functions on
# the stack tell which.

# Where a derivative of `scan` moves the work that is the same at each step out of it.
_HOISTERS = {"_scan_known_hoisting", "_scan_partial_eval_custom"}
# The functions by which that search enters a construct, and the user's name for each.
_ENTERED_BY = {
    "remat_partial_eval": "jax.checkpoint",
    "_cond_partial_eval": "a `cond`",
    "JaxprTrace.process_custom_jvp_call": "a custom derivative",
    "JaxprTrace.process_custom_vjp_call": "a custom derivative",
}


def _running_functions() -> list[str]:
    """The names of JAX's own functions on the stack, outermost first."""
    return [f.f_code.co_qualname for f in stack_frames() if _is_of_jax(f)][::-1]


def is_hoisting() -> bool:
    """Whether JAX is looking for work to move out of a `scan`, effects included.

    JAX 0.12.2 no longer moves effects. https://github.com/jax-ml/jax/issues/16637
    """
    return not _HOISTERS.isdisjoint(_running_functions())


def hoisting_from() -> str | None:
    """The innermost construct in which JAX is looking for work to hoist, if any."""
    inside = itertools.dropwhile(lambda n: n not in _HOISTERS, _running_functions())
    entered = [_ENTERED_BY[name] for name in inside if name in _ENTERED_BY]
    return entered[-1] if entered else None


def is_splitting_while_loop() -> bool:
    """Whether JAX is splitting a `while_loop` into its known and its unknown part.

    It then runs the known part, and later the whole loop, effects and all.
    """
    return any(name.startswith("_while_partial_eval") for name in _running_functions())


def custom_rule_depth() -> int:
    """How many calls of functions with a custom rule the running code is inside."""
    call = re.compile(r"custom_(jvp|vjp|vmap)\w*\.__call__")
    return len(list(filter(call.fullmatch, _running_functions())))


def is_in_backward_pass() -> bool:
    """Whether JAX is running the backward half of a gradient, custom rules included."""
    return any(
        frame.f_code.co_name.startswith("backward_pass") and _is_of_jax(frame)
        for frame in stack_frames()
    )
