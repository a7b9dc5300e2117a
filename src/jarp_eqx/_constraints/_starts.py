"""The one check of a start: each entry comes back from its map, or is refused.

Rounding, bounds that are far away, and the edge of a transform's range can all give an
unconstrained value that means something else, or that no solver can move again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jarp_eqx._constraints._maps import ValueMap, widened
from jarp_eqx._partition._arrays import eager_if_concrete, gathered, has_tracers
from jarp_eqx._text import entry_name

# An entry has to come back, and to be able to move, to within this share of itself.
_ACCURACY = 0.01
# Zero has no size to take a share of, so it is held to this distance.
_ACCURACY_AT_ZERO = 1e-3
# Among this many values or more, some lie next to zero by chance.
MANY = 8
# The step in the unconstrained value over which the slope of a map is measured.
_PROBE = 2**-7
# Under a trace, each name that an error may give has to be written beforehand.
_MAX_NAMED = 100
# Up to this distance from a bound, float32 still resolves a start of zero.
_FAR = 100.0

_OUTSIDE = "is not strictly inside its bounds{}"


class Subject(NamedTuple):
    """How an error names an array.

    Attributes:
        name: The name of the whole array.
        entry: Gives the name of the entry at a position in the flattened array.
        is_hidden: Whether its values must not be shown.
    """

    name: str
    entry: Callable[[int], str]
    is_hidden: bool = False

    @classmethod
    def of_array(cls, name: str, shape: tuple[int, ...], is_hidden: bool) -> "Subject":
        def entry(position: int) -> str:
            return entry_name(name, np.unravel_index(position, shape))

        return cls(name, entry, is_hidden)


class Start(NamedTuple):
    """An unconstrained array `u`, and what the map makes of it again."""

    u: Array
    back: Array
    is_refused: Array  # for each natural entry


def slack_among_many(largest: Array) -> Array:
    """The error that is allowed next to zero, in an array of `MANY` values or more."""
    return jnp.minimum(largest / 1000, 1e-5)


def try_start(value_map: ValueMap, x: Array, slack: ArrayLike | None = None) -> Start:
    """Unconstrain `x`, and judge each entry. `slack` is from `slack_among_many`."""
    # The cache of jit would keep a user's transform alive.
    run = _try_start if value_map.transform is not None else _try_start_compiled
    return run(value_map, x, slack)


def _try_start(value_map: ValueMap, x: Array, slack: ArrayLike | None) -> Start:
    result = value_map.inverse(x)
    accuracy = max(_ACCURACY, 4 * float(jnp.finfo(x.dtype).eps))
    value_map, u, x = jax.lax.stop_gradient((value_map, result, widened(x)))
    back = value_map(u)
    if jnp.shape(back) != x.shape:
        raise ValueError(
            f"The value has the shape {x.shape}, but its transform gives "
            f"{jnp.shape(back)}. Use a transform whose inverse takes this shape."
        )
    x, size = x.astype(back.dtype), jnp.abs(x).astype(jnp.finfo(back.dtype).dtype)
    slope = (value_map(u + _PROBE) - back) / _PROBE
    if slack is None:
        slack = slack_among_many(size.max()) if x.size >= MANY else 0.0

    # An error near zero is rounding if a slight change of `u` would undo it. That is
    # not so on the edge of a range, where the slope vanishes.
    slack = jnp.where(x == 0, _ACCURACY_AT_ZERO, slack).astype(size.dtype)
    rounding = jnp.minimum(slack, jnp.abs(slope) / 100)
    comes_back = jnp.abs(back - x) <= jnp.maximum(accuracy * size, rounding)

    # A start may come back by luck, so see whether a small move would arrive too.
    move = jnp.maximum(accuracy * size, _ACCURACY_AT_ZERO)
    step = jnp.minimum(move / jnp.abs(slope), _PROBE)
    if value_map.transform is not None:  # it may mix the entries
        step = step.min(initial=_PROBE)
    moved = value_map(u + step.astype(u.dtype)) - back
    can_move = jnp.abs(moved - step.astype(slope.dtype) * slope) <= move / 2

    is_refused = ~(comes_back & can_move)
    if value_map.transform is None:
        is_refused |= ~jnp.isfinite(u)
        is_refused &= ~(jnp.isinf(x) & (back == x))  # an infinity that has no bound
        if value_map.scale is not None:
            is_refused |= ~(value_map.scale > 0)  # only a traced one gets this far
    else:
        is_infinite = ~jnp.isfinite(u).all()
        is_refused |= is_infinite & (slope == 0)
        is_refused |= is_infinite & ~is_refused.any()
    return Start(result, back, is_refused)


_try_start_compiled = jax.jit(_try_start)


class _Fault(NamedTuple):
    """One way in which a start fails. `{}` in its text stands for the bounds."""

    applies: ArrayLike  # for each entry
    text: str
    fix: str


def _faults(start: Start, value_map: ValueMap, x: Array) -> list[_Fault]:
    """Why entries may have been refused. The first that applies is the reason."""
    is_wide = jnp.finfo(start.u.dtype).bits == 64
    or_widen = "" if is_wide else ", or enable 64-bit types"
    if value_map.transform is not None:
        text = "is not strictly inside its transform's range, or is too near its edge"
        return [_Fault(True, text, f"Start well inside that range{or_widen}")]
    fix = "Give a positive scale near the size of a finite start"
    badly_scaled = _Fault(
        True, f"is not resolved in {start.u.dtype} with its scale", fix
    )
    if value_map.bounds is None:
        return [badly_scaled]
    x = widened(x)
    lower, upper = (
        jnp.broadcast_to(side, x.shape).astype(x.dtype)
        for side in value_map.bounds.bounds().sides
    )
    distance = jnp.minimum(x - lower, upper - x)
    is_tiny = (x != 0) & (jnp.abs(x) < _ACCURACY_AT_ZERO) & (lower < 0) & (upper > 0)
    unresolved = f"is inside its bounds{{}}, but {start.u.dtype} loses it there"
    return [
        _Fault(~jnp.isfinite(x), _OUTSIDE, "Start from a finite value"),
        badly_scaled._replace(applies=jnp.isinf(lower) & jnp.isinf(upper)),
        _Fault((x < lower) | (x > upper), _OUTSIDE, "Start inside them, or widen them"),
        _Fault(
            (x == lower) | (x == upper),
            _OUTSIDE,
            "Start inside them, or hold it fixed. jarp.fit accepts a start on a bound",
        ),
        _Fault(
            is_tiny & (distance < _FAR),
            unresolved,
            f"Start from 0 if it is as good as 0{or_widen}",
        ),
        _Fault(
            distance > jnp.abs(x),
            unresolved,
            f"Write None for an open side, and not a bound far away{or_widen}",
        ),
        _Fault(True, unresolved, f"Start well inside them{or_widen}"),
    ]


def require_start(
    start: Start, value_map: ValueMap, x: Array, subject: Subject
) -> Array:
    """Give `start.u`, or raise. Under a trace, using the result is what raises."""
    is_traced = has_tracers(start.is_refused)
    if not is_traced and not gathered(start.is_refused).any():
        return start.u
    with eager_if_concrete((start, value_map, x)):
        faults = _faults(start, value_map, x)
        applies = [jnp.broadcast_to(fault.applies, x.shape) for fault in faults]
        reasons = jnp.stack(applies).argmax(axis=0)
    if is_traced:
        texts = [f"{fault.text.format('')}. {fault.fix}." for fault in faults]
        return error_at_entry(start.u, start.is_refused, subject, texts, reasons)
    position = int(gathered(start.is_refused).argmax())

    def at_entry(array: ArrayLike) -> Any:
        return np.broadcast_to(gathered(array), x.shape).flat[position]

    fault, limits = faults[at_entry(reasons)], ""
    if value_map.bounds is not None:
        limits = " [{!s}, {!s}]".format(*map(at_entry, value_map.bounds.bounds().sides))
    text = fault.text.format(limits)
    if not subject.is_hidden:
        value, back = at_entry(x), at_entry(start.back)
        has_moved = fault.text != _OUTSIDE and str(back) != str(value)
        outcome = f" (it comes back as {back!s})" if has_moved else ""
        text = f"is {value!s}, which {text}{outcome}"
    raise ValueError(f"{subject.entry(position)} {text}. {fault.fix}.")


def error_at_entry(
    result: Array,
    is_wrong: Array,
    subject: Subject,
    fault: str | Sequence[str],
    reasons: Array | None = None,
) -> Array:
    """`eqx.error_if`, with the name of the first entry that is wrong.

    If there are several faults, `reasons` has the index of each entry's own.
    """
    if not is_wrong.size:
        return result
    faults = [fault] if isinstance(fault, str) else fault
    first = is_wrong.argmax()
    index = 0 if reasons is None else reasons.ravel()[first]
    if is_wrong.size <= _MAX_NAMED:
        names = map(subject.entry, range(is_wrong.size))
        index += first * len(faults)
    else:
        names = [f"{subject.name} has an entry that"]
    messages = [f"{name} {text}" for name in names for text in faults]
    # Under `vmap`, Equinox takes the largest index, also of members that are right.
    index = jnp.where(is_wrong.any(), index, 0)
    return eqx.branched_error_if(result, is_wrong.any(), index, messages)
