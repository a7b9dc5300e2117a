"""Context for an error that a user's tie, transform or optimiser raises."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def noting(note: str, *kinds: type[Exception]) -> Iterator[None]:
    """Add a note to an error of one of these kinds."""
    try:
        yield
    except kinds as error:
        error.add_note(note)
        raise
