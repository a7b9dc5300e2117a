"""Runtime checks of annotations.

jaxtyping judges each array, and beartype each other value. We walk the containers
between them, to reach every item and to name the one that does not fit.
"""

from jarp_eqx._typecheck._annotations import (
    ArrayHint,
    Hint,
    annotations_of,
    array_hint,
    enclosing_names,
)
from jarp_eqx._typecheck._axes import Mismatch
from jarp_eqx._typecheck._hints import Check, compile_hint, fields_of
from jarp_eqx._typecheck._modules import Batch, on_tracers
from jarp_eqx._typecheck._typed import checks_are_on, typed

__all__ = [
    "ArrayHint",
    "Batch",
    "Check",
    "Hint",
    "Mismatch",
    "annotations_of",
    "array_hint",
    "checks_are_on",
    "compile_hint",
    "enclosing_names",
    "fields_of",
    "on_tracers",
    "typed",
]
