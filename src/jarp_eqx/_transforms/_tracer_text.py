"""Refuse a string that shows a tracer in place of its value."""

import re
from collections.abc import Iterable

from jarp_eqx._partition._arrays import PyTreeDef
from jarp_eqx._partition._metadata import Box, has_parts, named_parts


class TracerInText(TypeError):
    """A result or a checkpoint's key shows a tracer in place of its value."""


# Such as `JitTracer(~float32[])`, or `Traced<int32[3]>` in older versions of JAX.
TRACER_TEXT = re.compile(r"Trace(r[(<]|d<).*\w\[.*\]")


def refuse_tracer_text(metadata: Iterable[object], treedef: PyTreeDef) -> None:
    """Look through the metadata that a traced function made, and its nodes' data."""
    pending = list(metadata)
    treedef.walk(lambda _, data: pending.append(data), id, range(treedef.num_leaves))
    while pending:
        value = pending.pop()
        if isinstance(value, Box):
            pending.append(value.value)
        elif isinstance(value, str):
            if TRACER_TEXT.search(value):
                raise TracerInText(
                    "A traced value was formatted into a string of the result, which "
                    "would show a tracer. Return the value itself and format it "
                    "afterwards, or use jax.debug.print."
                )
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, tuple | list | set | frozenset):
            pending += value
        elif has_parts(type(value)):
            pending += named_parts(value).values()
