"""Draws the block benchmark's figures."""

import pathlib

from matplotlib.figure import Figure

BASELINE = "jax:bf16"


def draw(table: dict[str, dict[int, float]], path: pathlib.Path) -> None:
    """Time against M and, if bf16 was timed, the speed-up over it."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, 1 + (BASELINE in table), squeeze=False)[0]
    for name, times in table.items():
        style = {"color": "black", "linestyle": "--"} if name == BASELINE else {"marker": "."}
        panels[0].plot(list(times), list(times.values()), label=name, **style)
        if BASELINE in table:
            panels[1].plot(list(times), [table[BASELINE][m] / times[m] for m in times], **style)
    panels[0].set_yscale("log")
    panels[0].legend()
    for panel, label in zip(panels, ["microseconds per block", "speed-up over bf16"], strict=False):
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:.0f}")
        panel.set(xlabel="M (tokens)", ylabel=label)
        panel.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
