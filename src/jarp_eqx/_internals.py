"""Each read of stack frames, or of a dependency's names or private state.

Every function here relies on a detail of JAX, Equinox, jaxtyping or CPython that no
public interface gives, and says which. None runs at import. The tests hold each detail
against the oldest and the newest supported versions, so a release that changes one
fails there.
"""

import contextlib
import inspect
import itertools
import re
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.core
from jax.extend.core import (
    Effect,
    Jaxpr,
    JaxprEqn,
    Primitive,
    find_top_trace,
    jaxprs_in_params,
    primitives,
)

# Stack frames. Python 3.11 has no way to skip a package in a warning or a traceback.

_LIBRARIES = ("jarp_eqx.", "jax.", "equinox.", "jaxtyping.")


def _frames() -> Iterator[types.FrameType]:
    """The frames on the stack, from the caller outwards."""
    frame = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_library(frame: types.FrameType) -> bool:
    name = frame.f_globals.get("__name__", "")
    # `abc` builds each class, and `contextlib` ends each block.
    return name.startswith(_LIBRARIES) or name in ("abc", "contextlib")


def user_frame() -> tuple[types.FrameType, int]:
    """The innermost frame of the user's code, and its `stacklevel` for our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and _is_library(frame):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str) -> None:
    """Warn at the user's line, however deep in the libraries we are."""
    warnings.warn(message, stacklevel=user_frame()[1])


def hide_our_frames(error: BaseException) -> None:
    """Drop the libraries' frames that lead to the user's code, as JAX drops its own."""
    if jax.config.jax_traceback_filtering == "off":  # pyright: ignore[reportAttributeAccessIssue]
        return
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    shown, reached_user = None, False
    for entry in reversed(entries):
        reached_user |= not _is_library(entry.tb_frame)
        if not (reached_user and _is_library(entry.tb_frame)):
            shown = types.TracebackType(
                shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno
            )
    error.__traceback__ = shown


def enclosing_locals(qualname: str, names: Collection[str]) -> dict[str, object]:
    """Look up `names` in the running functions that enclose the definition `qualname`.

    A string annotation has no closure, so only the stack has its local names.
    """
    visible: dict[str, object] = {}
    if not names:
        return visible
    for frame in _frames():
        if qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            own = {n: value for n, value in frame.f_locals.items() if n in names}
            visible = own | visible  # an inner scope hides an outer one
    return visible


# CPython


@contextlib.contextmanager
def ignoring(category: type[Warning], start: str = "") -> Iterator[None]:
    """Ignore one kind of warning for a while.

    `warnings.catch_warnings` swaps the whole list of filters, and so loses what other
    threads do meanwhile. This adds one filter and takes it out again.
    """
    filters: Any = warnings.filters
    own = ("ignore", re.compile(start), category, None, 0)
    filters.insert(0, own)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the user has reset the filters
            filters.remove(own)


def is_generated(method: object) -> bool:
    """Whether `dataclasses` wrote this method.

    It leaves no mark, but it compiles every method inside one helper function, whose
    name stays in the code object.
    """
    inner = inspect.unwrap(method) if callable(method) else None
    code = getattr(inner, "__code__", None)
    if not isinstance(code, types.CodeType):
        return False
    return code.co_qualname.startswith("__create_fn__.")


# JAX's traces. JAX exports neither their classes nor the chain of enclosing ones.

_EVALUATING, _STAGING = "EvalTrace", "DynamicJaxprTrace"


def current_trace() -> jax.core.Trace:
    return find_top_trace(())


def _is_ours(trace: jax.core.Trace) -> bool:
    return type(trace).__module__.startswith("jarp_eqx.")


def _active_traces() -> Iterator[str]:
    """The class names of JAX's active traces, innermost first."""
    trace = current_trace()
    while trace is not None:
        if not _is_ours(trace):
            yield type(trace).__name__
        trace = getattr(trace, "parent_trace", None)


def transforms_values(trace: jax.core.Trace) -> bool:
    """Whether a trace is one of `grad`, `vmap` and the like, and not `jit` or eager."""
    return type(trace).__name__ not in (_EVALUATING, _STAGING) and not _is_ours(trace)


def is_staging() -> bool:
    """Whether operations are being written into a program, as under `jit`."""
    return _STAGING in _active_traces()


def is_tracing() -> bool:
    """Whether any transform is active: `jit`, but also an eager `grad` or `vmap`."""
    return any(name != _EVALUATING for name in _active_traces())


def jit_is_disabled() -> bool:
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def is_compiling() -> bool:
    """False where a jitted function runs eagerly: `disable_jit`, or `debug_nans`."""
    return is_staging() and not jit_is_disabled()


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


def is_of_current_trace(value: object) -> bool:
    """Whether `value` is a tracer of the innermost transform.

    No public call gives a tracer's trace.
    """
    is_tracer = isinstance(value, jax.core.Tracer)
    return is_tracer and getattr(value, "_trace", None) is current_trace()


def calls_the_host(primitive: Primitive) -> bool:
    """Whether a primitive is a callback. A pure one has no effect to tell it by."""
    return "callback" in primitive.name or primitive.name == "debug_print"


def inputs_read(jaxpr: Jaxpr) -> list[bool]:
    """For each input of a program, whether its results depend on it.

    Only JAX's own pass for dead code can see through nested programs.
    """
    from jax.interpreters.partial_eval import dce_jaxpr

    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def with_weak_type(array: jax.Array, is_weak: bool) -> jax.Array:
    """Set whether an array's type is weak, which only the primitive of casts can."""
    if jax.typeof(array).weak_type == is_weak:
        return array
    return primitives.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=is_weak, sharding=None
    )


class _TracerWithHook(jax.Array):
    """A tracer whose `__jax_array__` can be called, as Equinox's predicates expect.

    JAX 0.12 sets that attribute to `None`. All else is the tracer's own.
    """

    def __init__(self, tracer: jax.core.Tracer) -> None:
        object.__setattr__(self, "__jax_array__", lambda: tracer)

    def __getattribute__(self, name: str) -> object:
        hook = object.__getattribute__(self, "__jax_array__")
        return hook if name == "__jax_array__" else getattr(hook(), name)


def ask_predicate(predicate: Callable[[Any], object], leaf: Any) -> bool:
    """`predicate(leaf)`, also for Equinox's predicates on a tracer."""
    try:
        return bool(predicate(leaf))
    except TypeError as error:
        has_null_hook = getattr(leaf, "__jax_array__", ...) is None
        if type(error) is not TypeError or not has_null_hook:
            raise
    return bool(predicate(_TracerWithHook(leaf)))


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
            is_cond = rule.f_code.co_name == "_cond_batching_rule"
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
    """The names of the functions on the stack, outermost first."""
    return [frame.f_code.co_qualname for frame in _frames()][::-1]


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
    return any(name.startswith("backward_pass") for name in _running_functions())


# Equinox


def jit_inside(wrapper: object) -> object | None:
    """The `jax.jit` in an `eqx.filter_jit`, which Equinox's cache keeps alive.

    Without the attribute, programs are freed only by `jax.clear_caches`.
    """
    return getattr(wrapper, "_cached", None)


def is_declared_abstract(cls: type) -> bool:
    """Whether `cls` was given `is_abstract=True`.

    Equinox keeps such classes in a set beside its metaclass, and has no public test.
    """
    names = vars(type(eqx.Module))["__call__"].__globals__
    return cls in names.get("_abstract_module_registry", ())


def state_entry_path(state: eqx.nn.State, index: int) -> str | None:
    """The dotted path of the layer that an entry of a `State` belongs to.

    Equinox keeps the path, in JAX's spelling, only among the data of the node.
    """
    marker = state.tree_flatten()[1][index]
    if not isinstance(marker, str):
        return None
    keys = re.findall(r"\.(\w+)|\['(.*?)'\]|\[(.*?)\]", marker)
    return ".".join(map("".join, keys))


def inference_mode_wants() -> bool | None:
    """The flag's value, if it is `eqx.nn.inference_mode` that is reading an attribute.

    That function has no hook for a class, so only the stack tells.
    """
    equinox = eqx.nn.inference_mode
    frame = sys._getframe(1)
    while frame and frame.f_code.co_name == "__getattribute__":
        frame = frame.f_back
    if frame is None or frame.f_globals is not equinox.__globals__:
        return None
    while frame and frame.f_code is not equinox.__code__:
        frame = frame.f_back
    # It asks twice, and the second time the leaves are wrapped; metadata never is.
    return frame.f_locals["value"] if frame else True


# jaxtyping


def array_refusal(hint: Any, array: object) -> str:
    """Why an array does not fit a jaxtyping annotation, or "" if it does.

    `isinstance` gives no reason.
    """
    return hint.__instancecheck_str__(array)
