"""`bench --plot`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from cellfuse.cli.output import printable
from cellfuse.cli.tables import clipped, node_list

if TYPE_CHECKING:
    from cellfuse.tools.inspect.benchmark import Race
    from cellfuse.tools.inspect.kernels import KernelRow

DRAWN_KERNELS = 10
_PERCENTILES = np.linspace(0, 100, 401)


def draw(title: str, races: Sequence[Race], kernels: Sequence[KernelRow], kind: str, file: IO[bytes]) -> None:
    # Names are text: a dollar sign starts no formula, and a glyph that the font lacks is no fault.
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        count = len(races) + bool(kernels)
        figure = Figure((9, 3.2 * count), layout="constrained")
        figure.suptitle(printable(title))
        panels = [part.subplots() for part in figure.subfigures(count, 1, squeeze=False)[:, 0]]
        for panel, race in zip(panels, races, strict=False):
            _latencies(panel, race)
        if kernels:
            _kernels(panels[-1], kernels)
        figure.savefig(file, format=kind, dpi=120)


def _latencies(panel: Any, race: Race) -> None:
    for engine, times in race.latencies.items():
        panel.plot(np.percentile(times, _PERCENTILES), _PERCENTILES, label=engine)
    panel.set(xscale="log", xlabel=f"time for {race.title}", ylabel="% of calls that take no longer")
    low, high = panel.get_xlim()
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else range(1, 10)))
    panel.xaxis.set_major_formatter(EngFormatter("s"))
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.grid(alpha=0.3)
    panel.legend(loc="lower right")


def _kernels(panel: Any, kernels: Sequence[KernelRow]) -> None:
    slowest = sorted(kernels, key=lambda row: row.seconds or 0)[-DRAWN_KERNELS:]
    labels = [clipped(printable(node_list(row.nodes) or row.schedule), 50) for row in slowest]
    panel.barh(range(len(slowest)), [row.seconds for row in slowest], tick_label=labels)
    panel.set_xlabel(f"time of the slowest {len(slowest)} of {len(kernels)} kernels, in one call")
    panel.xaxis.set_major_formatter(EngFormatter("s"))
    panel.tick_params("y", labelsize=8)
