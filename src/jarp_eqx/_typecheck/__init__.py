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
from jarp_eqx._typecheck._batch import Batch, on_one_member
from jarp_eqx._typecheck._hints import fields_of
from jarp_eqx._typecheck._typed import checks_are_on, typed

__all__ = [
    "ArrayHint",
    "Batch",
    "Hint",
    "Mismatch",
    "annotations_of",
    "array_hint",
    "checks_are_on",
    "enclosing_names",
    "fields_of",
    "on_one_member",
    "typed",
]
