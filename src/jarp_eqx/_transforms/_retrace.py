"""Say why a function is traced again: on request, or if a number keeps causing it."""

import collections
import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Hashable

from jarp_eqx._options import option
from jarp_eqx._partition._arrays import abstract, is_shaped
from jarp_eqx._partition._metadata import detach, fingerprint, same
from jarp_eqx._partition._skeleton import anchors
from jarp_eqx._paths._parts import Part, parts
from jarp_eqx._text import short
from jarp_eqx._transforms._signatures import (
    Call,
    by_name,
    name_of,
    shown_path,
    underlying,
)
from jarp_eqx.tree._describe import diff

_logger = logging.getLogger("jarp_eqx")
_MAX_LINES = 20
_MAX_FORMS = 64
_TRACES_BEFORE_WARNING = 10
_NO_DIFFERENCE = (
    "no argument differs, so the cause is a JAX setting, a sharding, "
    "a jarp.trace block or a cleared cache"
)

# A call by path, with shapes for its arrays and types for its nodes.
Outline = dict[str, object]


class _NameOnly:
    """Stands for one function or object in an outline, and lets it die."""

    def __init__(self, value: object) -> None:
        self._text = short(value)

    def __repr__(self) -> str:
        return self._text


_names_only: weakref.WeakKeyDictionary[object, _NameOnly] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Hidden:
    """Stands for all that a `repr=False` field holds, as a hidden field of its own."""

    digest: int = dataclasses.field(repr=False)


def outline(call: Call) -> Outline:
    """Record what a trace depends on, and keep no array or function of the call."""
    fn, args, kwargs = call
    by_path: Outline = {}
    for name, argument in {"<function>": fn, **by_name(fn, args, kwargs)}.items():
        listed = parts(argument, name, as_written=True)
        for part in listed:
            path, value = shown_path(listed, part), _outlined(part)
            if part.is_hidden:
                value = Hidden(hash((by_path.get(path), part.path, fingerprint(value))))
            by_path[path] = value
    return by_path


def _outlined(part: Part) -> object:
    if part.is_node:
        return type(part.value)
    if is_shaped(part.value):
        return abstract(part.value)
    if watched := anchors(part.value):
        return _names_only.setdefault(watched[-1], _NameOnly(part.value))
    return detach(part.value)


def changes(before: Outline, after: Outline) -> list[str]:
    shared = [path for path in after if path in before]
    lines = diff(*({path: side[path] for path in shared} for side in (before, after)))
    lines += [f"{path}: is new" for path in after if path not in before]
    return lines + [f"{path}: is gone" for path in before if path not in after]


@dataclasses.dataclass
class _History:
    """The last trace of one function, and the numbers in its traces of each form."""

    last: Outline | None = None
    numbers: dict[Hashable, list[Outline]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )
    has_warned: bool = False


# Kept even while the option is off, so that turning it on explains the next retrace.
last_traces: weakref.WeakKeyDictionary[object, _History] = weakref.WeakKeyDictionary()


def _history_of(call: Call) -> _History:
    with contextlib.suppress(TypeError):  # not every callable has weak references
        return last_traces.setdefault(underlying(call[0]), _History())
    return _History()


def note_trace(call: Call) -> None:
    history, name = _history_of(call), name_of(call[0])
    before, history.last = history.last, outline(call)
    if before is not None and option("explain_retrace"):
        lines = changes(before, history.last) or [_NO_DIFFERENCE]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES} more"]
        _logger.warning("Tracing %s again:\n  %s", name, "\n  ".join(lines))
    watch_numbers(call, history.last)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | complex) and not isinstance(value, bool)


def watch_numbers(call: Call, now: Outline) -> None:
    """Count a trace with the outline `now`, and warn of a number that causes many."""
    history, name = _history_of(call), name_of(call[0])
    if history.has_warned:
        return
    numbers = {path: value for path, value in now.items() if _is_number(value)}
    form = hash(fingerprint({**now, **dict.fromkeys(numbers)}))
    if len(history.numbers) > _MAX_FORMS:
        history.numbers.clear()
    seen = history.numbers[form]
    if not any(same(numbers, earlier) for earlier in seen):
        seen.append(numbers)
    if len(seen) < _TRACES_BEFORE_WARNING:
        return
    history.has_warned = True
    history.numbers.clear()
    paths = [p for p, v in numbers.items() if not all(same(v, s.get(p)) for s in seen)]
    _logger.warning(
        "%s was traced and compiled %d times, only because the Python number at %s "
        "keeps changing (it is now %r). Make it an array, with jnp.asarray(value) or "
        "a jarp.array() field, and one program serves every value.",
        *(name, len(seen), " and at ".join(paths[:3]), numbers[paths[0]]),
    )
