"""Draw docs/performance.png from the speed ratios in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
PANELS = {  # The table's first heading, and which of a row's ratios.
    "Row-wise Adagrad against FBGEMM": ("Row-wise Adagrad", 0),
    "Adam against torch.optim.SparseAdam": ("Adam", 0),
    "Keras Adam against TFRA": ("Keras Adam", 0),
}


def ratios(heading, which):
    """Each row's name, median and quartiles, in the first table under that heading."""
    table = (DOCS / "performance.md").read_text().split(f"| {heading} | ")[1:]
    table = next(text for text in table if "times as fast" in text.splitlines()[0])
    for row in table.split("\n\n")[0].splitlines()[2:]:
        figures = re.findall(r"([\d.]+) \(([\d.]+) to ([\d.]+)\)", row)[which]
        yield row.split("`")[1], *map(float, figures)


figure = Figure(figsize=(11, 2.8), layout="constrained")
for axes, (title, (heading, which)) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
    names, medians, lows, highs = zip(*ratios(heading, which), strict=True)
    axes.barh(names, medians, color="#3b7fb8")
    axes.hlines(names, lows, highs, color="black")
    for name, median, high in zip(names, medians, highs, strict=True):
        axes.text(high, name, f"  {median:.1f}", va="center")
    axes.axvline(1, color="grey", linestyle=":")
    axes.set(title=title, xlabel="times as fast (dotted: the peer)", xlim=(0, 1.2 * max(highs)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
figure.savefig(DOCS / "performance.png", dpi=100)
