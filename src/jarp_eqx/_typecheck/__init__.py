"""Runtime checks of annotations, by jaxtyping and beartype."""

from jarp_eqx._typecheck._annotations import compile_annotation, enclosing_names
from jarp_eqx._typecheck._axes import mismatch_in_own_scope
from jarp_eqx._typecheck._hints import compile_hint
from jarp_eqx._typecheck._mismatch import Check, Mismatch
from jarp_eqx._typecheck._typed import typed

__all__ = [
    "Check",
    "Mismatch",
    "compile_annotation",
    "compile_hint",
    "enclosing_names",
    "mismatch_in_own_scope",
    "typed",
]
