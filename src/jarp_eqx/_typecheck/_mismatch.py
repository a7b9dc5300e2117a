"""What a failed check finds, and the error that tells the user."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jaxtyping

from jarp_eqx._text import described


class Mismatch(NamedTuple):
    """The part of a value that does not fit its annotation."""

    hint: Any
    value: Any
    reason: str = ""
    path: str = ""

    def error(self, subject: str) -> jaxtyping.TypeCheckError:
        text = self.hint.__name__ if isinstance(self.hint, type) else str(self.hint)
        expected = re.sub(r"\b(jaxlib\.\w+|jaxtyping|typing)\.", "", text)
        return jaxtyping.TypeCheckError(
            f"{subject}{self.path}: expected {expected}, got {described(self.value)}"
            f"{self.reason and f'; {self.reason}'}. "
            "Pass a value that fits, or correct the annotation."
        )


Check = Callable[[Any], Mismatch | None]
