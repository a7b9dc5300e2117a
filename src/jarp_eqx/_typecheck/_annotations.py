"""Read and resolve annotations."""

import inspect
import re
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from jarp_eqx._typecheck._hints import _accept, compile_hint
from jarp_eqx._typecheck._mismatch import Check


def enclosing_names(qualname: str, annotations: Iterable[Any]) -> dict[str, Any]:
    """What string annotations name among the locals of the enclosing functions."""
    used = {n for a in annotations if isinstance(a, str) for n in re.findall(r"\w+", a)}
    found, frame = {}, inspect.currentframe()
    while used and frame and "<locals>" in qualname:
        if qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            found = {n: v for n, v in frame.f_locals.items() if n in used} | found
        frame = frame.f_back
    return found


def compile_annotation(
    annotation: Any, module_names: dict[str, Any], local_names: Mapping[str, Any]
) -> Check:
    """Resolve one annotation by itself, so that a bad one disables only its check."""
    holder = type("holder", (), {"__annotations__": {"value": annotation}})
    try:
        hints = typing.get_type_hints(
            holder, module_names, dict(local_names), include_extras=True
        )
    except Exception:  # evaluating a string annotation can raise anything
        return _accept
    return compile_hint(hints["value"])
