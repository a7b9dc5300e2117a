"""Explain why a function is traced again."""

import contextlib
import logging
import weakref
from collections.abc import Sequence
from typing import Any

from jarp_eqx._options import option
from jarp_eqx._transforms._signature import by_name, name_of, underlying
from jarp_eqx.tree._data import abstract
from jarp_eqx.tree._diff import diff
from jarp_eqx.tree._skeleton import WeakSkeleton

_logger = logging.getLogger("jarp_eqx")
_MAX_LINES = 20
_NO_DIFFERENCE = (
    "no argument differs, so the cause is a JAX setting, a sharding, "
    "a jarp.trace block or a cleared cache"
)

# Kept even while the option is off, so that turning it on explains the next retrace.
last_traces: weakref.WeakKeyDictionary[Any, tuple[WeakSkeleton, list[Any]]] = (
    weakref.WeakKeyDictionary()
)


def note_trace(skeleton: WeakSkeleton, arrays: Sequence[Any]) -> None:
    shapes = list(map(abstract, arrays))
    call = fn, _, _ = skeleton.fill(shapes)
    last = None
    with contextlib.suppress(TypeError):  # not every callable has weak references
        last = last_traces.get(underlying(fn))
        last_traces[underlying(fn)] = skeleton, shapes
    if last is None or not option("explain_retrace"):
        return
    before, after = (
        {"<function>": called, **by_name(fn, args, kwargs)}
        for called, args, kwargs in (last[0].fill(last[1]), call)
    )
    lines = diff(before, after) or [_NO_DIFFERENCE]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES} more"]
    _logger.warning("Tracing %s again:\n  %s", name_of(fn), "\n  ".join(lines))
