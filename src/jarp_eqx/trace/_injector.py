"""The values of one `inject` block."""

from collections.abc import Hashable, Mapping, Sequence

from jaxtyping import Array, PyTree

from jarp_eqx._tracing import Watch
from jarp_eqx.trace._fit import Given
from jarp_eqx.trace._site import Site


class Injector:
    """Hands out a block's values in order, to the host or to a trace."""

    def __init__(
        self, collection: Hashable, values: Mapping[Hashable, Sequence[PyTree]]
    ) -> None:
        self.watch = Watch.new("inject", collection, values)
        self._values = {key: list(map(Given, items)) for key, items in values.items()}
        self._counts = dict.fromkeys(values, 0)
        self.error: Exception | None = None

    def has_more(self, key: Hashable) -> bool:
        return self._counts[key] < len(self._values[key])

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

    def unmatched(self) -> list[Hashable]:
        return [key for key, count in self._counts.items() if count == 0]

    def next_for(self, site: Site) -> list[Array] | None:
        """The arrays for this encounter of a checkpoint, if any are left."""
        if not self.watch.wants(site.key, site.collection):
            return None
        index = self._counts[site.key]
        self._counts[site.key] += 1
        if index >= len(self._values[site.key]):
            return None
        subject = f"inject: values[{site.key!r}][{index}]"
        return self._values[site.key][index].fit(site, subject)
