"""A fit, or a batch of fits, as text, as HTML and as columns."""

import dataclasses
import html
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jarp_eqx._text import HIDDEN, Table, number

_NUM_CORRELATIONS = 3
_WEAKEST_CORRELATION = 0.1
_MAX_ROWS = 200


def rounded(value: float, stderr: float) -> tuple[str, str]:
    """An error with two digits, and its value down to the same place."""
    if not (math.isfinite(value) and 0 < stderr < math.inf):
        return number(value), number(stderr)
    last_place = _exponent(float(f"{stderr:.1e}")) - 1
    largest = _exponent(max(abs(value), stderr))

    def text(x: float) -> str:
        if -4 <= largest <= 5:
            return f"{round(x, -last_place):z.{max(-last_place, 0)}f}"
        return f"{x / 10.0**largest:z.{max(largest - last_place, 0)}f}e{largest:+03}"

    return text(value), text(stderr)


def _exponent(size: float) -> int:
    return math.floor(math.log10(size))


@dataclasses.dataclass
class Report:
    """The results on the host. Each array has the batch axes, and then the names."""

    names: Sequence[str]
    is_tied: Sequence[bool]
    is_hidden: Sequence[bool]
    values: np.ndarray
    stderr: np.ndarray
    at_bound: np.ndarray
    correlation: np.ndarray
    converged: np.ndarray
    reduced_chi2: np.ndarray

    @property
    def is_batch(self) -> bool:
        return self.converged.ndim > 0

    def text(self) -> str:
        return "\n".join(filter(None, [self._headline(), repr(self._table())]))

    def html(self) -> str:
        headline = html.escape(self._headline())
        table = self._table()._repr_html_()
        return (
            f"<div><p><strong>{headline}</strong></p>{table}</div>"
            if headline
            else table
        )

    def _headline(self) -> str:
        if self.is_batch:
            failed, on_a_bound = ~self.converged, self.at_bound.any(axis=-1)
            undetermined = np.isinf(self.stderr).any(axis=-1)
            return (
                f"{failed.size:,} fits: {failed.sum():,} did not converge, "
                f"{on_a_bound.sum():,} sit on a bound, {undetermined.sum():,} have an "
                "undetermined value"
            )
        if self.converged:
            return ""
        return (
            "NOT CONVERGED: this is no minimum, so do not trust the values or errors."
        )

    def _table(self) -> Table:
        count = len(self.names)
        if self.is_batch:
            header = "name", "median", "median stderr", "at bound", "undetermined"
            summary = "The medians are of the converged fits that have an error there."
            return Table(header, self._batch_rows, count, summary, 4, _MAX_ROWS)
        header, summary = ("name", "value", "stderr", ""), "\n".join(self._remarks())
        return Table(header, self._rows, count, summary, 3, _MAX_ROWS)

    def _rounded(self, index: int, value: float, stderr: float) -> tuple[str, str]:
        if self.is_hidden[index]:
            return HIDDEN, HIDDEN
        return rounded(float(value), float(stderr))

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for index, name in enumerate(self.names):
            flags = {
                "at bound": self.at_bound[index],
                "undetermined": np.isinf(self.stderr[index]),
                "tied": self.is_tied[index],
            }
            note = ", ".join(flag for flag, is_set in flags.items() if is_set)
            yield (
                name,
                *self._rounded(index, self.values[index], self.stderr[index]),
                note,
            )

    def _batch_rows(self) -> Iterator[tuple[str, ...]]:
        for index, name in enumerate(self.names):
            values, stderr = self.values[..., index], self.stderr[..., index]
            is_good = self.converged & np.isfinite(stderr)
            medians = (
                np.median(x[is_good]) if is_good.any() else math.nan
                for x in (values, stderr)
            )
            counts = self.at_bound[..., index].sum(), np.isinf(stderr).sum()
            yield (
                name,
                *self._rounded(index, *map(float, medians)),
                *(f"{n:,}" for n in counts),
            )

    def _remarks(self) -> Iterator[str]:
        if self.at_bound.any():
            yield "at bound: the other errors are those with this value held there."
        if np.isinf(self.stderr).any():
            yield (
                "undetermined: it has no effect, or the data cannot tell it from "
                f"others in {self.stderr.dtype}."
            )
        yield from self._strongest_correlations()
        if np.isfinite(self.reduced_chi2):
            yield f"reduced χ²: {self.reduced_chi2:.3g}"

    def _strongest_correlations(self) -> list[str]:
        is_own = ~np.array(self.is_tied)
        strengths = np.triu(np.nan_to_num(np.abs(self.correlation)), 1)
        strengths *= np.outer(is_own, is_own)
        rows, columns = np.nonzero(strengths >= _WEAKEST_CORRELATION)
        order = np.argsort(-strengths[rows, columns], kind="stable")[:_NUM_CORRELATIONS]
        return [
            f"correlation of {self.names[i]} and {self.names[j]}: "
            f"{self.correlation[i, j]:+.2f}"
            for i, j in zip(rows[order], columns[order], strict=True)
        ]

    def to_dict(self) -> dict[str, Sequence[Any]]:
        hide = np.broadcast_to(self.is_hidden, self.values.shape)
        values, stderr = (np.where(hide, np.nan, x) for x in (self.values, self.stderr))
        if not self.is_batch:
            return {
                "name": list(self.names),
                "value": values.tolist(),
                "stderr": stderr.tolist(),
                "at_bound": self.at_bound.tolist(),
                "converged": [bool(self.converged)] * len(self.names),
            }
        columns = {"converged": self.converged, "reduced_chi2": self.reduced_chi2}
        for index, name in enumerate(self.names):
            own = {
                name: values,
                f"{name}.stderr": stderr,
                f"{name}.at_bound": self.at_bound,
            }
            for column, array in own.items():
                if column in columns:
                    raise ValueError(
                        f"Two columns are called {column!r}. Rename that field."
                    )
                columns[column] = array[..., index]
        return {column: array.ravel().tolist() for column, array in columns.items()}
