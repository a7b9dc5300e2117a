"""The one way to name a part of a tree: dotted paths, and patterns over them.

In a pattern, `*` matches within one segment, and `**` any number of segments.
"""

import collections
import difflib
import functools
import heapq
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from jarp_eqx._text import described

_SEGMENT = r"[^.]*"
_NEAREST = 5


@functools.lru_cache(maxsize=1024)
def _regex(pattern: str) -> re.Pattern[str]:
    """Matches a path that has a dot before each segment, the first too."""

    def segment(text: str) -> str:
        if text == "**":
            return rf"(?:\.{_SEGMENT})*"
        return r"\." + _SEGMENT.join(map(re.escape, re.split(r"\*+", text)))

    return re.compile("".join(map(segment, pattern.split("."))))


def as_patterns(given: str | Iterable[str], subject: str) -> list[str]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    patterns = list(given) if is_many else [given]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f'{subject} takes patterns such as "**.bias", alone or in a list; '
                f"got {described(pattern)}."
            )
    return patterns  # pyright: ignore[reportReturnType]


class Patterns:
    """Patterns in order, which notice those among them that never match."""

    def __init__(self, patterns: str | Iterable[str], subject: str) -> None:
        self.texts, self._subject = as_patterns(patterns, subject), subject
        # Plain paths are looked up, so that one for each leaf still takes linear time.
        self._plain: dict[str, list[int]] = collections.defaultdict(list)
        self._wild: list[tuple[int, re.Pattern[str]]] = []
        for index, text in enumerate(self.texts):
            if "*" in text:
                self._wild.append((index, _regex(text)))
            else:
                self._plain[text].append(index)
        self._covering: dict[str, list[int]] = {}
        self.matched: set[int] = set()

    def naming(self, path: str) -> list[int]:
        """The indices of the patterns that match this very path."""
        dotted = f".{path}" if path else ""
        wild = [index for index, regex in self._wild if regex.fullmatch(dotted)]
        return self._plain.get(path, []) + wild

    def covering(self, path: str) -> list[int]:
        """The indices of the patterns that match this path, or a node above it."""
        if (found := self._covering.get(path)) is None:
            own = self.naming(path)
            self.matched.update(own)
            above = self.covering(path.rpartition(".")[0]) if path else []
            found = self._covering[path] = list({*above, *own}) if own else above
        return found

    def spells_out(self, index: int, paths: Iterable[str]) -> bool:
        """Whether a pattern reaches each of these parts by its exact name.

        A fixed field is chosen only so, as a dotfile is in a shell.
        """
        segments = self.texts[index].split(".")
        return all(
            any(
                segment == path.rpartition(".")[2]
                and _regex(".".join(segments[: end + 1])).fullmatch(f".{path}")
                for end, segment in enumerate(segments)
            )
            for path in paths
        )

    def check(self, paths: Sequence[str]) -> Self:
        """Refuse a pattern that matches none of `paths`, nor a node above one."""
        for path in paths:
            self.covering(path)
        self.require_matches(paths)
        return self

    def require_matches(self, paths: Iterable[str]) -> None:
        """Refuse a pattern that has not matched, and show the nearest of `paths`."""
        for index, pattern in enumerate(self.texts):
            if index not in self.matched:
                nearest = ", ".join(map(repr, _nearest(pattern, paths)))
                raise ValueError(
                    f"{self._subject}: the pattern {pattern!r} matches nothing. "
                    + (
                        f"The nearest paths are {nearest}."
                        if nearest
                        else "The tree has no parts."
                    )
                )


def _nearest(pattern: str, paths: Iterable[str]) -> list[str]:
    wanted = pattern.replace("**.", "")
    length = wanted.count(".") + 1

    def likeness(path: str) -> float:
        ending = ".".join(path.split(".")[-length:])
        return max(
            difflib.SequenceMatcher(None, wanted, text).ratio()
            for text in (path, ending)
        )

    return heapq.nlargest(_NEAREST, dict.fromkeys(filter(None, paths)), key=likeness)
