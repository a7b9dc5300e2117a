"""The text of errors, and tables that print as text or HTML."""

import contextlib
import dataclasses
import functools
import html
import inspect
import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np


@contextlib.contextmanager
def noting(note: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Add a note to any error of this kind that the block raises."""
    try:
        yield
    except kind as error:
        error.add_note(note)
        raise


def array_type(array: Any) -> str:
    """Write a dtype and a shape as JAX does: `float32[2,3]`."""
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


class _Short(reprlib.Repr):
    """A repr that never reads an array, and shows no address of a function."""

    def repr1(self, x: Any, level: int) -> str:
        if eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct):
            return array_type(x)
        if isinstance(x, type):
            return x.__qualname__
        if isinstance(x, functools.partial):
            inside = self.repr1((x.func, *x.args, *x.keywords.values()), level)
            return f"partial{inside}"
        if inspect.isroutine(x) or (callable(x) and hasattr(x, "__wrapped__")):
            return f"<function {getattr(x, '__name__', '?').strip('<>')}>"
        if dataclasses.is_dataclass(x):
            fields = dataclasses.fields(x) if level > 0 else ()
            shown = (
                f"{field.name}={self.repr1(getattr(x, field.name, ...), level - 1)}"
                for field in fields
                if field.repr
            )
            return f"{type(x).__name__}({', '.join(shown)})"
        return super().repr1(x, level)


_WIDTH = 60
_short = _Short()
_short.maxlevel = 3
_short.maxstring = _short.maxother = _WIDTH


def short(value: object) -> str:
    text = " ".join(_short.repr(value).splitlines())
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."


# What tables and errors show for the value of a `repr=False` field.
HIDDEN = "<hidden>"


def number(value: object) -> str:
    """A NumPy scalar for a table, with six significant digits at most."""
    plain = value.item() if isinstance(value, np.generic) else value
    return f"{plain:.6g}" if isinstance(plain, float | complex) else str(plain)


def entry_name(path: str, index: Sequence[object]) -> str:
    """One entry of an array: `w[0,1]`."""
    return f"{path}[{','.join(map(str, index))}]" if index else path


def described(value: Any) -> str:
    """A value with its shape or its type, for errors."""
    shape = value.shape if hasattr(type(value), "shape") else None
    detail = f"shape {shape}" if type(shape) is tuple else type(value).__name__
    library = "NumPy " if isinstance(value, np.ndarray | np.generic) else ""
    return f"{library}{short(value)} ({detail})"


# No colour is set, so that the table reads in light and dark themes alike.
_CELL = "padding:0.15em 0.75em;white-space:pre;border:0;background:none"
_RULE = "1px solid rgba(128,128,128,0.5)"


def _one_line(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


class Cell(NamedTuple):
    """An entry of a table: the text that is shown, and the value for `to_dict`."""

    text: str
    value: object


def _text_of(cell: object) -> str:
    return cell.text if isinstance(cell, Cell) else number(cell)


def _value_of(cell: object) -> object:
    value = cell.value if isinstance(cell, Cell) else cell
    return value.item() if isinstance(value, np.generic) else value


class Table:
    """Rows that print as aligned text, and as HTML in a notebook.

    Only the first `limit` rows are read, until `to_dict` asks for the others. The last
    `num_numeric` columns hold numbers. A table that is cut may show `chosen_rows` in
    place of the first, and say in a `hint` how to see the rest.
    """

    hint = ""

    def __init__(
        self,
        header: Sequence[str],
        read_rows: Callable[[], Iterable[Sequence[object]]],
        total_rows: int,
        summary: str = "",
        num_numeric: int = 1,
        limit: int = 50,
        *,
        chosen_rows: Iterable[Sequence[object]] | None = None,
        hint: str = "",
    ) -> None:
        self.header, self.total_rows = header, total_rows
        self.summary, self.num_numeric, self.hint = summary, num_numeric, hint
        first = list(itertools.islice(chosen_rows or read_rows(), limit))
        self.rows = [tuple(map(_text_of, row)) for row in first]
        self._read_rows = read_rows if total_rows > limit else first.copy

    def to_dict(self) -> dict[str, list[Any]]:
        """Give every row, as columns by name, with the numbers unrounded.

        It is ready for `pandas.DataFrame`.
        """
        if len(set(self.header)) < len(self.header):
            raise ValueError(f"Two columns are called {self.header[0]!r}. Rename one.")
        rows = list(self._read_rows())
        columns = enumerate(self.header)
        return {name: [_value_of(row[i]) for row in rows] for i, name in columns}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and repr(self) == repr(other)

    def _footer(self) -> list[str]:
        rest = self.total_rows - len(self.rows)
        lines = [f"... and {rest:,} more rows{self.hint}" if rest else "", self.summary]
        return list(filter(None, lines))

    def _sides(self) -> list[str]:
        num_text = len(self.header) - self.num_numeric
        return ["left"] * num_text + ["right"] * self.num_numeric

    def __repr__(self) -> str:
        rows = [list(map(_one_line, row)) for row in (self.header, *self.rows)]
        columns = []
        for cells, side in zip(zip(*rows, strict=True), self._sides(), strict=True):
            pad = str.ljust if side == "left" else str.rjust
            width = max(map(len, cells))
            columns.append([pad(cell, width) for cell in cells])
        lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
        return "\n".join([*lines, *self._footer()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str], style: str = "") -> str:
            inside = (
                f'<{tag} style="{_CELL};text-align:{side};{style}">'
                f"{html.escape(_one_line(cell))}</{tag}>"
                for cell, side in zip(cells, self._sides(), strict=True)
            )
            return f"<tr>{''.join(inside)}</tr>"

        head = row("th", self.header, f"border-bottom:{_RULE}")
        body = "".join(row("td", cells) for cells in self.rows)
        foot = "<br>".join(map(html.escape, self._footer()))
        return (
            '<table class="jarp-table" style="border-collapse:collapse;'
            'font-family:monospace;color:inherit;table-layout:auto">'
            f"<thead>{head}</thead><tbody>{body}</tbody>"
            f'<tfoot><tr><td colspan="{len(self.header)}" style="{_CELL};'
            f'text-align:left;border-top:{_RULE}">{foot}</td></tr></tfoot></table>'
        )
