"""The values of one `inject` block."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from jarp_eqx.trace._fit import Given
from jarp_eqx.trace._site import Site


def uncountable(key: Hashable, place: str) -> RuntimeError:
    return RuntimeError(
        f"inject inside a traced function cannot count the runs of checkpoint {key!r}, "
        f"which is inside `{place}`. Put the block outside every transform, or inside "
        "that function."
    )


class Injector:
    def __init__(
        self, collection: Hashable, values: Mapping[Any, Sequence[Any]]
    ) -> None:
        self.collection = collection
        self._values = {key: list(map(Given, items)) for key, items in values.items()}
        self._counts = dict.fromkeys(values, 0)
        self.error: Exception | None = None
        self.hidden_in: str | None = None

    def wants(self, site: Site) -> bool:
        return site.is_in(self.collection) and site.key in self._values

    def has_more(self, site: Site) -> bool:
        return self.wants(site) and self._counts[site.key] < len(self._values[site.key])

    @contextlib.contextmanager
    def hiding(self, place: str) -> Iterator[None]:
        """Mark code in a trace whose checkpoints this block cannot get to see."""
        outer, self.hidden_in = self.hidden_in, place
        try:
            yield
        finally:
            self.hidden_in = outer

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

    def unmatched(self) -> list[Any]:
        return [key for key, count in self._counts.items() if count == 0]

    def next_for(self, site: Site) -> list[Any] | None:
        """The arrays for this encounter of a checkpoint, if any are left."""
        if not self.wants(site):
            return None
        index = self._counts[site.key]
        self._counts[site.key] += 1
        if index >= len(self._values[site.key]):
            return None
        subject = f"inject: values[{site.key!r}][{index}]"
        return self._values[site.key][index].fit(site, subject)
