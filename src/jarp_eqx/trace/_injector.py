"""The values of one `inject` block."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

from jaxtyping import Array, PyTree

from jarp_eqx._core._contexts import Watch
from jarp_eqx.trace._fit import Replacement
from jarp_eqx.trace._site import Site


class Injector:
    """Hands out a block's values in order, to the host or to a trace."""

    def __init__(
        self, collection: Hashable, values: Mapping[Hashable, Sequence[PyTree]]
    ) -> None:
        self.watch = Watch.new("inject", collection, values)
        self._values = {
            key: list(map(Replacement, items)) for key, items in values.items()
        }
        self._counts = dict.fromkeys(values, 0)
        self.error: Exception | None = None

    def has_more(self, key: Hashable) -> bool:
        return self._counts[key] < len(self._values[key])

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

    def warnings(self) -> Iterator[str]:
        """Say which values were not used."""
        counts = self._counts
        if unmatched := [repr(key) for key in counts if not counts[key]]:
            yield (
                f"inject: no checkpoint in collection {self.watch.collection!r} had "
                f"the key {', '.join(unmatched)}."
            )
        for key, values in self._values.items():
            if 0 < counts[key] < len(values):
                yield (
                    f"inject: only {counts[key]} of the {len(values)} values for "
                    f"{key!r} were used. Give one for each time that it is met."
                )

    def peek(self, key: Hashable, collection: Hashable) -> Replacement | None:
        """The value that the next encounter of a checkpoint gets, if there is one."""
        is_due = self.watch.wants(key, collection) and self.has_more(key)
        return self._values[key][self._counts[key]] if is_due else None

    def next_for(self, site: Site, is_used: bool = True) -> list[Array] | None:
        """Count an encounter. Give its arrays, if it has any and they are used."""
        if not self.watch.wants(site.key, site.collection):
            return None
        given, index = self.peek(site.key, site.collection), self._counts[site.key]
        self._counts[site.key] += 1
        if given is None or not is_used:
            return None
        return given.fit(site, f"inject: values[{site.key!r}][{index}]")
