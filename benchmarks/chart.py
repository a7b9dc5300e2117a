"""Draw the chart of the performance page, from the table on that page."""

import pathlib
import re

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).parents[1] / "docs"
# These can be read on a light page and on a dark one.
INK, QUICKER, SLOWER = "#808890", "#14a098", "#d98a2b"


def read_rows():
    """The label and the ratio of each row of the table."""
    text = (DOCS / "performance.md").read_text().replace("`", "")
    rows = re.findall(r"^\| (.+) \| .+ \| (.+) \| \*\*([\d.]+)\*\* \|$", text, re.M)
    return {f"{case}\nagainst {other}": float(ratio) for case, other, ratio in rows}


if __name__ == "__main__":
    rows = read_rows()
    colours = ("text.color", "axes.labelcolor", "xtick.color", "ytick.color")
    plt.rcParams.update(dict.fromkeys(colours, INK) | {"svg.hashsalt": "chart"})
    figure, axes = plt.subplots(figsize=(8, 0.48 * len(rows)), layout="constrained")
    for place, ratio in enumerate(rows.values()):
        colour = QUICKER if ratio <= 1 else SLOWER
        axes.barh(place, ratio - 1, left=1, height=0.55, color=colour)
        axes.text(max(ratio, 1) * 1.08, place, f"{ratio:g}", va="center")
    axes.axvline(1, color=INK, linewidth=1)
    axes.set_xscale("log")
    axes.set_xlim(min(rows.values()) / 1.5, 1.5 * max(rows.values()))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("our time over theirs (lower is better)")
    axes.set_yticks(range(len(rows)), rows, fontsize=9)
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    path = DOCS / "images" / "performance.svg"
    figure.savefig(path, transparent=True, metadata={"Date": None})
