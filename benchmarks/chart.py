"""Draws the README's chart of speed against error, from the manual's tables for BERT-base."""

import argparse
import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
TOKENS, COLUMN = 128, "1x128, ms"


def tables() -> dict[str, list[dict[str, str]]]:
    """The rows for each machine, by the headers of their cells."""
    text, found = (DOCS / "performance.md").read_text(), {}
    for table, machine in re.findall(r"^(\| BERT-base on ([^|]+?) *\|.*?)\n\n", text, re.M | re.S):
        header, _, *rows = (
            [c.strip() for c in line.split("|")[1:-1]] for line in table.split("\n")
        )
        found[machine] = [dict(zip(["name", *header[1:]], row, strict=True)) for row in rows]
    return found


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    machines = tables()
    figure, panels = plt.subplots(1, len(machines), figsize=(10, 3.2), layout="constrained")
    for panel, (machine, rows) in zip(panels, machines.items(), strict=True):
        points = {r["name"]: (float(r["error"]), TOKENS / float(r[COLUMN]) * 1e3) for r in rows}
        for name, point in points.items():
            ours = name.startswith("ours, ")
            style = {"color": "tab:orange" if ours else "dimgrey"}
            panel.plot(*point, "o" if ours else "s", **style)
            label = name.removeprefix("ours, ").replace(", ", "\n" if point[0] > 1e-5 else ", ")
            offset = (0, -22 if "\n" in label else 6)
            panel.annotate(
                label, point, offset, textcoords="offset points", ha="center", size=8, **style
            )
        panel.text(0.03, 0.9, "● torch_gemm", color="tab:orange", transform=panel.transAxes)
        panel.set(title=f"BERT-base on two cores of {machine}", xscale="log", xlim=(1e-7, 6))
        panel.set(xlabel="error of the output, in norm", ylabel="tokens a second")
        panel.set_ylim(0, 1.25 * max(speed for _, speed in points.values()))
    figure.savefig(DOCS / "speed_and_error.png", dpi=100)


if __name__ == "__main__":
    main()
