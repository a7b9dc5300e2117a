"""A table that prints as aligned text, and as HTML in a notebook."""

import dataclasses
import html
from collections.abc import Sequence

MAX_ROWS = 50

# No colour is set, so that the table reads in light and dark themes alike.
_CELL = "padding:0.15em 0.75em;white-space:pre;border:0;background:none"
_RULE = "1px solid rgba(128,128,128,0.5)"


def _one_line(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """Rows of text, whose last `num_numeric` columns hold numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    total_rows: int
    summary: str = ""
    num_numeric: int = 1

    def _footer(self) -> list[str]:
        rest = self.total_rows - len(self.rows)
        lines = [f"... and {rest:,} more rows" if rest else "", self.summary]
        return list(filter(None, lines))

    def _sides(self) -> list[str]:
        return ["left"] * (len(self.header) - self.num_numeric) + [
            "right"
        ] * self.num_numeric

    def __repr__(self) -> str:
        lines = [list(map(_one_line, row)) for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.ljust if side == "left" else str.rjust for side in self._sides()]
        text = [
            "  ".join(pad(c, w) for pad, c, w in zip(pads, line, widths, strict=True))
            for line in lines
        ]
        return "\n".join([*map(str.rstrip, text), *self._footer()])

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
