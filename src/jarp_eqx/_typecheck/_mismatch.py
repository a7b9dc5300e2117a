"""What a failed check finds, and the error that tells the user."""

import re
import typing
from typing import NamedTuple

import jaxtyping

from jarp_eqx._text import described
from jarp_eqx._typecheck._annotations import Hint


class Mismatch(NamedTuple):
    """The part of a value that does not fit its annotation.

    Checks return one and do not raise, since a union or a batch may try again.
    """

    path: str
    hint: Hint
    value: object
    reason: str = ""
    fix: str = "Pass a value that fits, or correct the annotation."
    is_array: bool = False  # whether an array was both expected and given

    def error(self, prefix: str = "") -> jaxtyping.TypeCheckError:
        reason, fix = _namesake(self.hint, self.value) or (self.reason, self.fix)
        return jaxtyping.TypeCheckError(
            f"{prefix}{self.path}: expected {hint_text(self.hint)}, "
            f"got {described(self.value)}{reason and f'; {reason}'}. {fix}"
        )


def hint_text(hint: Hint) -> str:
    """An annotation as its author would write it."""
    text = hint.__name__ if isinstance(hint, type) else str(hint)
    text = re.sub(r"\b(jaxlib\.\w+|jaxtyping|typing|__main__)\.", "", text)
    text = re.sub(r"[\w.]+(\.<locals>[\w.]*)*\.<locals>\.", "", text)
    return re.sub(r"Annotated\[(?:\w+\.)*(\w+), leading axes ", r"Batch[\1, ", text)


def _namesake(hint: Hint, value: object) -> tuple[str, str] | None:
    """The reason and the fix, if the error would read "expected A, got A"."""
    for expected in (hint, typing.get_origin(hint), *typing.get_args(hint)):
        if not isinstance(expected, type) or expected in type(value).__mro__:
            continue
        for actual in type(value).__mro__:
            if actual.__name__ != expected.__name__:
                continue
            wanted, given = (
                f"{c.__module__}.{c.__qualname__}" for c in (expected, actual)
            )
            if wanted != given:
                return f"that is {given}, not {wanted}", f"Pass a {wanted}."
            return (
                f"the class {actual.__name__} was defined again, and the annotation "
                "and the value come from different definitions",
                "Run the code that has the annotation again, and make the value anew.",
            )
    return None
