"""A fit, or a batch of fits, as text, as HTML and as columns."""

import html
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jarp_eqx._fitting._objective import on_host
from jarp_eqx._parameters._coordinates import Coordinates
from jarp_eqx._partition._arrays import gathered, is_numeric, is_python_number
from jarp_eqx._paths._parts import shown
from jarp_eqx._text import HIDDEN, Table, number

if TYPE_CHECKING:
    from jarp_eqx._fitting._result import Uncertainty

_NUM_CORRELATIONS = 3
_WEAKEST_CORRELATION = 0.1
_MAX_ROWS = 200
_MAX_LISTED = 30  # names in one remark


def rounded(value: float, stderr: float) -> str:
    """A value down to the second digit of its error, but with two digits of its own."""
    if not (math.isfinite(value) and 0 < stderr < math.inf):
        return number(value)
    last_place = _exponent(float(f"{stderr:.1e}")) - 1
    if value and _exponent(abs(value)) < last_place:
        return number(float(f"{value:.1e}"))
    largest = _exponent(max(abs(value), stderr))
    if -4 <= largest <= 5:
        return f"{round(value, -last_place):z.{max(-last_place, 0)}f}"
    return f"{value / 10.0**largest:z.{max(largest - last_place, 0)}f}e{largest:+03}"


def _with_error(value: float, stderr: float) -> tuple[str, str]:
    """A value and its error, with the same exponent."""
    text = rounded(value, stderr)
    if "e" not in text or not 0 < stderr < abs(value) < math.inf:
        return text, rounded(stderr, stderr)
    mantissa, exponent = text.split("e")
    digits = len(mantissa.partition(".")[2])
    return text, f"{stderr / 10.0 ** int(exponent):.{digits}f}e{exponent}"


def _exponent(size: float) -> int:
    return math.floor(math.log10(size))


def _listed(items: Iterable[str]) -> str:
    items = iter(items)
    first = list(itertools.islice(items, _MAX_LISTED))
    num_more = sum(1 for _ in items)
    return ", ".join(first) + (f" and {num_more:,} more" if num_more else "")


class Report:
    """The results on the host. Each array has the batch axes, and then the entries."""

    def __init__(self, fit: "Uncertainty[Any]") -> None:
        self.coordinates = Coordinates(fit._build)
        self.entries, self.is_batch = self.coordinates.entries(), fit.converged.ndim > 0
        self.confidence = fit._confidence
        self.is_float32 = fit._eps > np.finfo(float).eps
        self.values, self.stderr, self.intervals, self.correlation = on_host(
            (fit._values, fit._stderr, fit._intervals, fit.correlation)
        )
        self.at_bound, self.is_entangled, self.is_coarse = on_host(
            (fit._at_bound, fit._is_entangled, fit._is_coarse)
        )
        self.ok, self.converged, self.cost, self.dof, self.reduced_chi2 = on_host(
            (fit.ok, fit.converged, fit.cost, fit.dof, fit.reduced_chi2)
        )

    def text(self) -> str:
        return "\n".join(filter(None, [self._headline(), repr(self._table())]))

    def html(self) -> str:
        headline, table = html.escape(self._headline()), self._table()._repr_html_()
        if not headline:
            return table
        return f"<div><p><strong>{headline}</strong></p>{table}</div>"

    def _headline(self) -> str:
        if self.is_batch:
            is_undetermined = np.isinf(self.stderr).any(axis=-1)
            return (
                f"{self.ok.sum():,} of {self.ok.size:,} fits are ok: "
                f"{np.sum(~self.converged):,} did not converge, "
                f"{self.at_bound.any(axis=-1).sum():,} sit on a bound, "
                f"{is_undetermined.sum():,} have an undetermined value"
            )
        if self.converged:
            return ""
        return (
            "NOT CONVERGED: this is no minimum, so do not trust the values or errors."
        )

    def _table(self) -> Table:
        if self.is_batch:
            header = "name", "median", "median stderr", "at bound", "undetermined"
            rows, remarks = self._batch_rows, self._batch_remarks()
        else:
            ends = () if self.intervals is None else ("lower", "upper")
            header = "name", "value", "stderr", *ends, ""
            rows, remarks = self._rows, self._remarks()
        summary, count = "\n".join(remarks), len(self.entries)
        return Table(header, rows, count, summary, len(header) - 1, _MAX_ROWS)

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for index, entry in enumerate(self.entries):
            stderr = float(self.stderr[index])
            numbers = _with_error(float(self.values[index]), stderr)
            if self.intervals is not None:
                ends = self.intervals[:, index].tolist()
                numbers += tuple(
                    "" if math.isnan(x) else rounded(x, stderr) for x in ends
                )
            flags = {
                "at bound": self.at_bound[index],
                "held": self.converged and math.isnan(stderr),
                "undetermined": math.isinf(stderr),
                "tied": entry.is_tied,
            }
            note = ", ".join(flag for flag, is_set in flags.items() if is_set)
            yield (
                entry.name,
                *([HIDDEN] * len(numbers) if entry.is_hidden else numbers),
                note,
            )

    def _batch_rows(self) -> Iterator[tuple[str, ...]]:
        def median(x: np.ndarray) -> float:
            return float(np.median(x)) if x.size else math.nan

        for index, entry in enumerate(self.entries):
            values, stderr = self.values[..., index], self.stderr[..., index]
            numbers = _with_error(
                median(values[self.converged & ~np.isinf(stderr)]),
                median(stderr[self.converged & np.isfinite(stderr)]),
            )
            counts = self.at_bound[..., index].sum(), np.isinf(stderr).sum()
            numbers = (HIDDEN, HIDDEN) if entry.is_hidden else numbers
            yield entry.name, *numbers, *(f"{count:,}" for count in counts)

    def _batch_remarks(self) -> Iterator[str]:
        if fixed := _listed(self._fixed()):
            yield f"fixed: {fixed}"
        yield "The medians are of the converged fits that determine the value."

    def _remarks(self) -> Iterator[str]:
        if fixed := _listed(self._fixed()):
            yield f"fixed: {fixed}"
        if self.converged and np.isnan(self.stderr).any():
            yield (
                "held: the cost does not curve upward from its bound, so the other "
                "errors are those with the value held there."
            )
        yield from self._why_undetermined()
        if self.is_coarse:
            outcome = (
                "which widens the errors" if self.converged else "so it cannot converge"
            )
            yield f"rounding: the dtype is coarser than the data, {outcome}."
            if self.is_float32:
                yield "Centre an axis that is far from zero, or enable 64-bit types."
        if self.intervals is not None:
            yield f"lower and upper: the profile interval of {self.confidence:.2%}"
        yield from self._strongest_correlations()
        if np.isfinite(self.reduced_chi2):
            freedom = "" if self.dof is None else f", degrees of freedom: {self.dof:,}"
            yield f"reduced χ²: {self.reduced_chi2:.3g}{freedom}"
        elif self.dof is None and np.isfinite(self.cost):
            yield f"negative log-likelihood: {self.cost:.2f}"

    def _why_undetermined(self) -> Iterator[str]:
        if not np.isinf(self.stderr).any():
            return
        names = [self.entries[i].name for i in np.flatnonzero(self.is_entangled)]
        if not names:
            yield "undetermined: the value has no effect on the cost."
        elif len(names) == 1:
            yield f"undetermined: the cost does not curve along {names[0]}."
        elif self.is_float32:
            yield f"undetermined: float32 cannot tell {_listed(names)} apart."
            yield (
                "That may hide part of any error. Fix one of them, centre the axis, or "
                "enable 64-bit types."
            )
        else:
            yield f"undetermined: the data cannot tell {_listed(names)} apart. Fix one."

    def _fixed(self) -> Iterator[str]:
        """Each fixed number with its value, or only the name of a large array."""
        coordinates, num_fits = self.coordinates, self.converged.size
        for path, value in coordinates.fixed():
            if is_python_number(value) and path not in coordinates.types:
                text = "" if coordinates.is_hidden(path) else f" = {number(value)}"
                yield f"{shown(path)}{text} (a Python {type(value).__name__})"
                continue
            shape, dtype = coordinates.types[path]
            free = coordinates.positions.get(path, np.arange(0))
            count = math.prod(shape) - len(free)
            if count > 4 or not (is_numeric(dtype) and num_fits):
                yield f"{shown(path)} ({count:,} entries)"
                continue
            rows = gathered(value).reshape(num_fits, -1)
            for position in np.setdiff1d(range(math.prod(shape)), free).tolist():
                name, column = coordinates.name_of(path, position), rows[:, position]
                is_shown = (
                    not coordinates.is_hidden(path) and (column == column[0]).all()
                )
                yield f"{name} = {number(column[0])}" if is_shown else name

    def _strongest_correlations(self) -> list[str]:
        is_own = np.array([not entry.is_tied for entry in self.entries])
        strengths = np.triu(np.nan_to_num(np.abs(self.correlation)), 1)
        strengths *= np.outer(is_own, is_own)
        rows, columns = np.nonzero(strengths >= _WEAKEST_CORRELATION)
        order = np.argsort(-strengths[rows, columns], kind="stable")[:_NUM_CORRELATIONS]
        return [
            f"correlation of {self.entries[i].name} and {self.entries[j].name}: "
            f"{self.correlation[i, j]:+.2f}"
            for i, j in zip(rows[order], columns[order], strict=True)
        ]

    def to_dict(self) -> dict[str, Sequence[Any]]:
        numbers = {"value": self.values, "stderr": self.stderr}
        if self.intervals is not None:
            numbers["lower"], numbers["upper"] = np.moveaxis(self.intervals, -2, 0)
        is_hidden = [entry.is_hidden for entry in self.entries]
        by_entry = {key: np.where(is_hidden, np.nan, x) for key, x in numbers.items()}
        by_entry["at_bound"] = self.at_bound
        if not self.is_batch:
            return {
                "name": [entry.name for entry in self.entries],
                **{key: array.tolist() for key, array in by_entry.items()},
                "converged": [bool(self.converged)] * len(self.entries),
                "ok": [bool(self.ok)] * len(self.entries),
            }
        own = "ok", "converged", "reduced_chi2"
        columns = {name: getattr(self, name) for name in own}
        for index, entry in enumerate(self.entries):
            for key, array in by_entry.items():
                column = entry.name if key == "value" else f"{entry.name}.{key}"
                if column in columns:
                    raise ValueError(
                        f"Two columns are called {column!r}. Rename that field."
                    )
                columns[column] = array[..., index]
        return {column: array.ravel().tolist() for column, array in columns.items()}
