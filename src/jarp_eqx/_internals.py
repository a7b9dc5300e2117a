"""Each read of stack frames, or of a dependency's names or private state.

Every function here is a bet on today's JAX, Equinox, jaxtyping or CPython. Each says
what forces the bet, and what happens if a release loses it. None runs at import.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import re
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn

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


def _warn_of_change(library: str, consequence: str) -> None:
    warn(
        f"This version of {library} differs from those that jarp-eqx knows, so "
        f"{consequence}. Upgrade jarp-eqx, or use an older {library}.",
        RuntimeWarning,
    )


# Stack frames. Python 3.11 has no way to skip a package in a warning or a traceback.
# If a library is renamed, a message points at its line and not at the user's.

_LIBRARIES = ("jarp_eqx.", "jax.", "equinox.", "jaxtyping.")


def _is_library(frame: types.FrameType) -> bool:
    name = frame.f_globals.get("__name__", "")
    # `abc` builds each class, and `contextlib` ends each block.
    return name.startswith(_LIBRARIES) or name in ("abc", "contextlib")


def user_frame() -> tuple[types.FrameType, int]:
    """The innermost frame of the user's, and its `stacklevel` for our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and _is_library(frame):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in the libraries we are."""
    warnings.warn(message, category, stacklevel=user_frame()[1])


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
    """These names among the locals of the running functions that `qualname` is in.

    A string annotation has no closure. If frames are named otherwise, the names are
    not found, and stand for `Any` as every unknown name does.
    """
    found, frame = {}, inspect.currentframe()
    while names and frame:
        if qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            found = {n: v for n, v in frame.f_locals.items() if n in names} | found
        frame = frame.f_back
    return found


# CPython


@contextlib.contextmanager
def ignoring(category: type[Warning], start: str = "") -> Iterator[None]:
    """Ignore one kind of warning for a while.

    `warnings.catch_warnings` swaps the whole list of filters, and so loses what other
    threads do meanwhile. We add one filter and take it out again. If Python stops
    reading that list, the warning shows.
    """
    filters: Any = warnings.filters
    filters.insert(0, own := ("ignore", re.compile(start), category, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the user has reset the filters
            filters.remove(own)


def _origin(method: object) -> str | None:
    """The outermost scope that a function was written in."""
    inner = inspect.unwrap(method) if callable(method) else None
    code = getattr(inner, "__code__", None)
    is_code = isinstance(code, types.CodeType)
    return code.co_qualname.partition(".")[0] if is_code else None


@functools.cache
def _origin_of_generated() -> str | None:
    @dataclasses.dataclass
    class Probe:
        def by_hand(self) -> None: ...

    origin = _origin(Probe.__eq__)
    if origin in (None, "__eq__", "Probe", _origin(Probe.by_hand)):
        _warn_of_change("Python", "a dataclass C(1) may count as the same as C(1.0)")
    return origin


def is_generated(method: object) -> bool:
    """Whether `dataclasses` wrote this method.

    It leaves no mark, but writes them all inside one function, whose name we learn
    from a class of our own. If that stops telling them apart, the first use warns.
    """
    return (origin := _origin(method)) is not None and origin == _origin_of_generated()


# JAX's traces. JAX exports neither their classes nor the chain of enclosing ones.


def current_trace() -> jax.core.Trace:
    return find_top_trace(())


def _active_traces() -> Iterator[jax.core.Trace]:
    trace = current_trace()
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


@functools.cache
def _trace_classes() -> tuple[type, type]:
    """The classes of the trace that evaluates, and of the one that writes a program.

    We learn them by tracing. If the chain is lost, the first use warns.
    """
    seen: list[list[type]] = []

    def note() -> None:
        seen.append(list(map(type, _active_traces())))

    with jax.core.eval_context():
        note()
        jax.make_jaxpr(lambda: (note(), jax.vmap(note, axis_size=1)()))()
    evaluating, staging, batching = seen
    if staging[0] not in batching:
        _warn_of_change("JAX", "code under vmap or grad inside jit is taken for eager")
    return evaluating[0], staging[0]


def transforms_values(trace: jax.core.Trace) -> bool:
    """Whether a trace is one of `grad`, `vmap` and the like: not `jit`, nor none."""
    return type(trace) not in _trace_classes() and not _is_ours(trace)


def _is_ours(trace: jax.core.Trace) -> bool:
    return type(trace).__module__.startswith("jarp_eqx.")


def is_staging() -> bool:
    """Whether operations are being written into a program, as under `jit`."""
    return _trace_classes()[1] in map(type, _active_traces())


def is_tracing() -> bool:
    """Whether any transform is active: `jit`, but also an eager `grad` or `vmap`."""
    evaluating, _ = _trace_classes()
    return any(type(t) is not evaluating and not _is_ours(t) for t in _active_traces())


def jit_is_disabled() -> bool:
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def is_compiling() -> bool:
    """False where a jitted function runs eagerly: `disable_jit`, or `debug_nans`."""
    return is_staging() and not jit_is_disabled()


def staged_for() -> str | None:
    """What the program that is being written is for: `"jit"`, `"scan"` and so on."""
    for trace in _active_traces():
        if frame := getattr(trace, "frame", None):
            return frame.debug_info.traced_for
    return None


@functools.cache
def _label_of_conditions() -> str | None:
    seen: dict[str, str | None] = {}

    def note(part: str, x: bool) -> bool:
        seen[part] = staged_for()
        return x

    parts = functools.partial(note, "condition"), functools.partial(note, "body")
    with jax.core.eval_context(), jax.disable_jit(False):
        jax.make_jaxpr(lambda x: jax.lax.while_loop(*parts, x))(False)
    if seen["condition"] == seen["body"]:
        _warn_of_change("JAX", "a checkpoint may make a batched while_loop miscount")
        return None
    return seen["condition"]


def is_in_while_condition() -> bool:
    """Whether the program that is being written is the condition of a `while_loop`.

    Only JAX's label for its error messages tells, so we learn it from a loop of our
    own. If that stops telling the condition from the body, the first use warns.
    """
    label = _label_of_conditions()
    return label is not None and staged_for() == label


def trace_methods() -> dict[str, str]:
    """The methods that JAX calls on a trace, each with the construct that it is for.

    They differ between versions. One that is named otherwise raises when it is called.
    """
    prefixes = "process_", "stage_", "cur_"
    names = (name for name in vars(jax.core.Trace) if name.startswith(prefixes))
    return {name: name.removeprefix("process_") for name in names}


def copy_trace_settings(trace: jax.core.Trace, source: jax.core.Trace) -> None:
    """Make JAX expand for `trace` the operations that it expands for `source`.

    A new trace has no argument for that. Without the attribute, this raises.
    """
    trace.requires_low = source.requires_low


def is_of_current_trace(value: object) -> bool:
    """Whether `value` is a tracer of the innermost transform.

    No public call gives a tracer's trace. Without the attribute the answer is no, and
    a `derived` value under a transform is computed at each read.
    """
    is_tracer = isinstance(value, jax.core.Tracer)
    return is_tracer and getattr(value, "_trace", None) is current_trace()


def calls_the_host(primitive: Primitive) -> bool:
    """Whether a primitive is a callback, which a pure one shows by its name alone.

    If one is renamed, `eqx.error_if` is reported in XLA's words, and later.
    """
    return "callback" in primitive.name or primitive.name == "debug_print"


def inputs_read(jaxpr: Jaxpr) -> list[bool]:
    """For each input of a program, whether its results depend on it.

    Only JAX's own pass can see through nested programs. If it moves, this raises.
    """
    from jax.interpreters.partial_eval import dce_jaxpr

    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def with_weak_type(array: jax.Array, is_weak: bool) -> jax.Array:
    """No public function makes a weak array, but the primitive of casts does.

    If its parameters change, this raises.
    """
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
    """`predicate(leaf)`. If the stand-in stops working, the `TypeError` shows."""
    try:
        return bool(predicate(leaf))
    except TypeError as error:
        if (
            type(error) is not TypeError
            or getattr(leaf, "__jax_array__", ...) is not None
        ):
            raise
    return bool(predicate(_TracerWithHook(leaf)))


# JAX's programs, as the trace tools read and write them


def donates(params: Mapping[str, Any]) -> bool:
    """Whether a call gives up an operand's buffer, which only a parameter shows.

    If it is renamed, `memoize` may merge a call that JAX would refuse to repeat.
    """
    return any(params.get("donated_invars", ()))


def _scope_names(equation: JaxprEqn) -> list[str]:
    return [scope.name for scope in equation.source_info.name_stack.stack]


@functools.cache
def _check_scope_names() -> None:
    name = type("Name", (str,), {})("probe")
    with jax.core.eval_context():
        traced = jax.make_jaxpr(jax.named_scope(name)(lambda x: jax.lax.neg(x)))(0.0)
    if not any(found is name for found in _scope_names(traced.eqns[0])):
        _warn_of_change("JAX", "trace.tagged may find no tags")


def scope_names(equation: JaxprEqn) -> list[str]:
    """The very objects that the `jax.named_scope`s around an equation were given.

    JAX shows them only as one text. If it stops keeping them, the first use warns.
    """
    _check_scope_names()
    return _scope_names(equation)


def unwrapped(
    primitive: Primitive, params: dict[str, Any]
) -> tuple[Primitive, dict[str, Any]]:
    """An equation in the usual form, if it is one of JAX's "hijax" operations.

    Those share one primitive, and hide their programs in an object. If that changes,
    a transform raises on running a mark that it did not find, and `inject` warns.
    """
    if params.keys() != {"_prim"}:
        return primitive, params
    name = type(params["_prim"]).__name__
    own = {
        key: value.jaxpr if isinstance(value, jax.stages.Traced) else value
        for key, value in getattr(params["_prim"], "params", {}).items()
    }
    if name == "RematTraced":
        return primitives.remat_p, {"prevent_cse": True} | own
    return Primitive(name), own


_CONSTRUCTS = {
    "cond": "`cond` or `switch`",
    "while": "`while_loop`, or a `fori_loop` with traced bounds",
    "custom_jvp_call": "`custom_jvp_call`, a function with a custom derivative",
    "custom_vjp_call": "`custom_vjp_call`, a function with a custom derivative",
    "CustomJVPTraced": "`custom_jvp`, a function with a custom derivative",
    "CustomVJPTraced": "`custom_vjp`, a function with a custom derivative",
    "CustomRoot": "`custom_root`, a function with a custom derivative",
    "Scan3": "`scan`, as JAX builds it with `jax_scan3` on",
}


def construct_text(name: str) -> str:
    """What a user wrote to get this primitive. A new name is shown as it is."""
    return _CONSTRUCTS.get(name, f"`{name}`")


def checkpoint_effects() -> tuple[Effect, Effect, Effect]:
    """An ordered effect, an unordered one, and one that a batched branch refuses.

    Only JAX's own effects are allowed in every transform, and it exports none, so we
    take those of its callbacks. `check_checkpoints` tests that they still serve.
    """
    from jax.experimental import io_callback

    def effect_of(call: Callable[..., object], *args: None, ordered: bool) -> Effect:
        with jax.core.eval_context():
            traced = jax.make_jaxpr(lambda: call(lambda: None, *args, ordered=ordered))
            (effect,) = traced().effects
        return effect

    unordered = effect_of(jax.debug.callback, ordered=False)
    io = effect_of(io_callback, None, ordered=False)

    class NoBatchedBranch(type(unordered)):
        """An effect that makes `vmap` refuse to run code for elements that skip it.

        `vmap` turns a `cond` into both its branches, and leaves no sign that it did.
        It refuses if a branch has the IO effect, but remat refuses that one too. The
        first test is by equality and the second by type, so this passes for IO only
        in `vmap`.
        """

        def __eq__(self, other: object) -> bool:
            return other is self or other is io

        def __hash__(self) -> int:
            return hash(io)

    return effect_of(jax.debug.callback, ordered=True), unordered, NoBatchedBranch()


_REFUSALS = {
    "devices": r".*more than 1 device.*OrderedDebug",
    "while_loop": r"Unordered IO effects not supported in while_loop",
    "composite": r"<.*OrderedDebugEffect object",  # the text of a `KeyError`
    "cond": r".*IO effects? not supported in .*cond",
}


def refused_by(error: Exception) -> str | None:
    """What made JAX refuse a checkpoint's effect, if that is what an error is about.

    Only its words tell. If they change, the user gets JAX's error in place of ours.
    """
    text = str(error)
    return next((k for k, words in _REFUSALS.items() if re.match(words, text)), None)


# Where a derivative of `scan` moves the work that is the same at each step out of it.
_HOISTERS = {"_scan_known_hoisting", "_scan_partial_eval_custom"}


def _running_functions() -> list[str]:
    """The names of the functions on the stack, outermost first."""
    names, frame = [], inspect.currentframe()
    while frame:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return names[::-1]


def is_hoisting() -> bool:
    """Whether JAX is looking for work to move out of a `scan`.

    It also linearizes with partial evaluation, and only the caller tells the two
    apart. If the caller is renamed, `check_checkpoints` warns.
    """
    return not _HOISTERS.isdisjoint(_running_functions())


def is_hoisting_from_remat() -> bool:
    """Whether that search has gone into a `jax.checkpoint`. It is the same bet."""
    inside = itertools.dropwhile(lambda n: n not in _HOISTERS, _running_functions())
    return "remat_partial_eval" in inside


def is_repeating_for_remat() -> bool:
    """Whether JAX is differentiating a `jax.checkpoint` as `jax_remat3` makes it.

    That repeats every operation, effects or not, and no public rule can stop it. If
    these functions are renamed, `check_checkpoints` warns.
    """
    return not {"remat_transform", "_f_rem"}.isdisjoint(_running_functions())


def _is_in_backward_pass() -> bool:
    return any(name.startswith("backward_pass") for name in _running_functions())


@functools.cache
def _check_backward_pass() -> None:
    seen = []

    def backward(_: None, cotangent: jax.Array) -> tuple[jax.Array]:
        seen.append(_is_in_backward_pass())
        return (cotangent,)

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), backward)
    _trial(jax.grad(identity))
    if not any(seen):
        _warn_of_change("JAX", "inject may not notice a gradient that ignores it")


def is_in_backward_pass() -> bool:
    """Whether JAX is running the backward half of a gradient, custom rules included.

    Only the stack tells. If that fails, the first use warns.
    """
    _check_backward_pass()
    return _is_in_backward_pass()


def _count_runs(jaxpr: Jaxpr, primitive: Primitive) -> int:
    count = 0
    for equation in jaxpr.eqns:
        _, params = unwrapped(equation.primitive, equation.params)
        inner = (_count_runs(j, primitive) for j in jaxprs_in_params(params))
        count += params.get("length", 1) * sum(inner)
        count += equation.primitive is primitive
    return count


def _trial(program: Callable[..., object]) -> Jaxpr | None:
    """A function of one number as a program, or `None` if it is refused."""
    try:
        with jax.core.eval_context(), jax.disable_jit(False):
            return jax.make_jaxpr(program)(1.0).jaxpr
    except Exception:  # a user's program would be refused too, and that is loud
        return None


def _keeps_runs(primitive: Primitive, mark: Callable[[Any], Any]) -> bool:
    """Whether each program that rests on a bet keeps its three runs, or is refused."""
    remat = jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]

    def loop(factor: Callable[[], jax.Array], x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda c, _: (c * factor(), None), x, length=3)[0]

    def invariant(x: jax.Array) -> jax.Array:
        return loop(lambda: mark(x), x)

    def constant_in_remat(x: jax.Array) -> jax.Array:
        return loop(lambda: remat(mark)(1.0), x)

    def batched_branch(x: jax.Array) -> jax.Array:
        branch = jax.vmap(lambda x: jax.lax.cond(x > 0, mark, lambda x: x, x))
        return branch(jax.lax.broadcast(x, (1,)))

    loops = map(jax.value_and_grad, (invariant, remat(invariant), constant_in_remat))
    programs = filter(None, map(_trial, (*loops, batched_branch)))
    return all(_count_runs(jaxpr, primitive) == 3 for jaxpr in programs)


def _keeps_effects(mark: Callable[[Any], Any]) -> bool:
    """Whether a mark's effect shows outside each construct, so that none is dropped."""
    with_jvp, with_vjp = jax.custom_jvp(mark), jax.custom_vjp(mark)
    with_jvp.defjvp(lambda primals, tangents: (*primals, *tangents))
    with_vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))

    def loop(x: jax.Array) -> object:
        return jax.lax.scan(lambda c, _: (mark(c), None), x, length=1)

    remat = jax.checkpoint(mark)  # pyright: ignore[reportPrivateImportUsage]
    programs = list(filter(None, map(_trial, (mark, remat, with_jvp, with_vjp, loop))))
    return all(programs[0].effects <= jaxpr.effects for jaxpr in programs)


@functools.cache
def _check_checkpoints(
    primitive: Primitive, bind: Callable[[Any], Any], options: tuple[str, ...]
) -> None:
    mark = functools.partial(bind)  # a new function, which is in none of JAX's caches
    if _keeps_runs(primitive, mark) and _keeps_effects(mark):
        return
    consequence = "a checkpoint may be met too seldom or too often"
    if options:
        warn(
            f"With {' and '.join(options)} on in this version of JAX, {consequence}. "
            "Use the trace tools without that option.",
            RuntimeWarning,
        )
    else:
        _warn_of_change("JAX", consequence)


# Each of these options swaps a construct for a new version of it.
_REWRITES = "jax_remat3", "jax_scan3", "jax_custom_jvp3", "jax_custom_vjp3"


def check_checkpoints(primitive: Primitive, bind: Callable[[Any], Any]) -> None:
    """Warn once, unless JAX runs `primitive` as often as the identity `bind` is met."""
    options = tuple(name for name in _REWRITES if getattr(jax.config, name, False))
    _check_checkpoints(primitive, bind, options)


# Equinox


def jit_inside(wrapper: object) -> object | None:
    """The `jax.jit` in an `eqx.filter_jit`, which Equinox's cache keeps alive.

    Without the attribute, programs are freed only by `jax.clear_caches`.
    """
    return getattr(wrapper, "_cached", None)


def is_declared_abstract(cls: type) -> bool:
    """Whether `cls` was given `is_abstract=True`.

    Equinox shows that only by refusing a call, which we stop before it builds anything.
    If it words the refusal otherwise, a decorated abstract class can be called.
    """
    if not issubclass(cls, eqx.Module):
        return False

    def stop(cls: type) -> NoReturn:
        raise TypeError

    own = vars(cls).get("__new__")
    cls.__new__ = staticmethod(stop)
    try:
        type(eqx.Module).__call__(cls)
    except TypeError as error:
        return "abstract `equinox.Module`" in str(error)
    finally:
        del cls.__new__
        if own is not None:
            cls.__new__ = own
    return False


def state_entry_path(state: eqx.nn.State, index: int) -> str | None:
    """The dotted path of the layer that an entry of a `State` belongs to.

    Equinox keeps it, in JAX's spelling, only among the data of the node. Without it the
    entries go by position, and a file that has paths is refused for its keys.
    """
    marker = state.tree_flatten()[1][index]
    if not isinstance(marker, str):
        return None
    keys = re.findall(r"\.(\w+)|\['(.*?)'\]|\[(.*?)\]", marker)
    return ".".join(map("".join, keys))


def _inference_mode_wants() -> bool | None:
    frame, equinox = sys._getframe(1), eqx.nn.inference_mode
    while frame and (
        frame.f_globals is globals() or frame.f_code.co_name == "__getattribute__"
    ):
        frame = frame.f_back
    if frame is None or frame.f_globals is not equinox.__globals__:
        return None
    while frame and frame.f_code is not equinox.__code__:
        frame = frame.f_back
    # It asks twice, and the second time the leaves are wrapped; metadata never is.
    return frame.f_locals["value"] if frame else True


@functools.cache
def _check_inference_mode() -> None:
    seen = []

    def __getattribute__(self: object, name: str) -> object:
        if name == "inference":
            seen.append(_inference_mode_wants())
        return object.__getattribute__(self, name)

    probe = type("Probe", (), {"__getattribute__": __getattribute__})()
    eqx.nn.inference_mode([probe], False)
    if False not in seen:
        _warn_of_change("Equinox", "inference_mode may skip a flag that is metadata")


def inference_mode_wants() -> bool | None:
    """The flag's value, if it is `eqx.nn.inference_mode` that is reading an attribute.

    It has no hook, so only the stack tells. If that fails, the first use warns.
    """
    _check_inference_mode()
    return _inference_mode_wants()


# jaxtyping


def array_refusal(hint: Any, array: object) -> str:
    """Why an array does not fit a jaxtyping annotation, or "" if it does.

    `isinstance` gives no reason. Without the method, each check raises.
    """
    return hint.__instancecheck_str__(array)
