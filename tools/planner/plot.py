"""Plots the share of time that saves and failures waste, against the interval between saves."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from longstride.data.base.errors import InputError
from longstride.data.base.units import format_seconds
from longstride.tools.planner.saving import Saving

FORMATS = (".png", ".svg", ".pdf")


def write_plot(saving: Saving, path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path}: the plot's name must end in one of {', '.join(FORMATS)}.")
    try:
        draw_waste(saving).savefig(path, dpi=150)
    except OSError as error:
        raise InputError(f"{path}: the plot cannot be written: {error.strerror}.") from error


def draw_waste(saving: Saving) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    marked = [saving.configured, saving.asynchronous, saving.synchronous]
    intervals = np.geomspace(min(s.interval for s in marked) / 5, max(s.interval for s in marked) * 5, 300)
    for name, model, best, color in (
        ("Asynchronous", saving.times.asynchronous(), saving.asynchronous, "C0"),
        ("Synchronous", saving.times.synchronous(), saving.synchronous, "C1"),
    ):
        wasted = [1 - model.goodput(interval) for interval in intervals]
        axes.plot(intervals / 60, wasted, color=color, label=f"{name}, with restart and restore")
        first_order = [model.first_order_waste(interval) for interval in intervals]
        axes.plot(intervals / 60, first_order, "--", color=color, label=f"{name}, first order")
        axes.plot(best.interval / 60, best.waste, "o", color=color, label=f"Best: {format_seconds(best.interval)}")
    configured = saving.configured
    label = f"As configured: {format_seconds(configured.interval)}"
    axes.plot(configured.interval / 60, configured.waste, "kx", markersize=9, label=label)
    axes.set(
        xscale="log",
        xlabel="Minutes of training between saves",
        ylabel="Time wasted",
        ylim=(0, min(1.0, 3 * max(s.waste for s in marked))),
        title=f"With a failure every {format_seconds(saving.times.mtbf)}",
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda minutes, _: f"{minutes:g}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, fontsize="small")
    return figure
