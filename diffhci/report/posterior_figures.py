"""Figures of a posterior."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

from diffhci.report.sky_image import label_sky_axes

type Dated = tuple[np.ndarray, np.ndarray]
"""Dates, and offsets shaped ``[draw, date, 2]``."""

_FAINT: dict[str, Any] = {"color": "C0", "alpha": 0.15, "linewidth": 0.8}
_MARKS: dict[str, Any] = {"fmt": ".", "color": "C3", "zorder": 3}


def sky_figure(ellipses_mas: np.ndarray, tracks: Dated | None, epochs: Dated | None) -> Figure:
    figure = Figure(figsize=(12, 5.6), layout="constrained")
    panels = figure.subplot_mosaic([["sky", "East"], ["sky", "North"]] if tracks else [["sky"]])
    sky = panels["sky"]
    sky.plot(ellipses_mas[..., 0].T, ellipses_mas[..., 1].T, **_FAINT)
    reach = 1.1 * np.quantile(np.abs(ellipses_mas).max(axis=(1, 2)), 0.8)
    sky.set(xlim=(-reach, reach), ylim=(-reach, reach))
    label_sky_axes(sky)
    if tracks and epochs:
        low, middle, high = np.quantile(epochs[1], [0.16, 0.5, 0.84], axis=0)
        spread = np.stack([middle - low, high - middle])
        sky.errorbar(middle[:, 0], middle[:, 1], xerr=spread[..., 0], yerr=spread[..., 1], **_MARKS)
        for k, name in enumerate(("East", "North")):
            panels[name].plot(tracks[0], tracks[1][..., k].T, **_FAINT)
            panels[name].errorbar(epochs[0], middle[:, k], spread[..., k], **_MARKS)
            panels[name].set(xlabel="MJD", ylabel=f"{name} (mas)")
    return figure


def prediction_figure(offsets_mas: np.ndarray, epoch_mjd: float) -> Figure:
    figure = Figure(figsize=(5.5, 5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*offsets_mas.T, ".", markersize=2, alpha=0.3)
    label_sky_axes(axes)
    axes.set_title(f"Predicted position on MJD {epoch_mjd:g}")
    axes.set_adjustable("datalim")
    return figure


def corner_figure(draws: Mapping[str, np.ndarray]) -> Figure:
    count = len(draws)
    figure = Figure(figsize=(1.3 * count + 1, 1.3 * count + 1))
    margin = 0.95 / figure.get_figwidth()
    grid = figure.add_gridspec(count, count, left=margin, bottom=margin, right=0.99, top=0.99, wspace=0.06, hspace=0.06)
    columns = [_with_round_numbers(name, values.ravel()) for name, values in draws.items()]
    spans = [tuple(np.quantile(values, [0.002, 0.998])) for _, values in columns]
    for row, column in ((i, j) for i in range(count) for j in range(i + 1)):
        axes = figure.add_subplot(grid[row, column])
        (x_name, x), (y_name, y) = columns[column], columns[row]
        if row == column:
            axes.hist(x, 30, range=spans[column], histtype="stepfilled", color="C0", alpha=0.6)
        else:
            density = ndimage.gaussian_filter(np.histogram2d(y, x, 36, (spans[row], spans[column]))[0], 1.0)
            ordered = np.sort(density, axis=None)
            levels = ordered[np.searchsorted(np.cumsum(ordered) / ordered.sum(), [0.05, 0.32])]
            edges = np.maximum.accumulate([*levels, ordered[-1]]) * [1, 1 + 1e-9, 1 + 2e-9]
            axes.contourf(density, edges, extent=(*spans[column], *spans[row]), colors=["#b5d3ea", "#3d87c0"])
        axes.set_xlim(spans[column])
        axes.locator_params(nbins=3)
        axes.ticklabel_format(useOffset=False)
        axes.tick_params(labelsize=8, axis="x", labelrotation=45)
        axes.tick_params(labelsize=8, axis="y")
        axes.set(xlabel=x_name if row == count - 1 else "", ylabel=y_name if column == 0 < row else "")
        axes.tick_params(labelbottom=row == count - 1, labelleft=column == 0 < row, left=row > column)
    figure.align_labels()
    return figure


def trace_figure(draws: Mapping[str, np.ndarray]) -> Figure:
    rows = math.ceil(len(draws) / 3)
    figure = Figure(figsize=(13, 1.6 * rows + 0.3), layout="constrained")
    for k, (label, values) in enumerate(_with_round_numbers(*item) for item in draws.items()):
        axes, step = figure.add_subplot(rows, 3, k + 1), 1 + values.shape[1] // 500
        axes.plot(np.arange(values.shape[1])[::step], values.T[::step], linewidth=0.5, alpha=0.7)
        axes.ticklabel_format(useOffset=False)
        axes.set_title(label, fontsize=10)
    return figure


def _with_round_numbers(name: str, values: np.ndarray) -> tuple[str, np.ndarray]:
    """Very small or large values in units of a power of ten, which joins the label."""
    name, power = name.replace("$", r"\$"), math.floor(math.log10(np.median(np.abs(values)) or 1))
    return (name, values) if -3 < power < 4 else (f"{name} / 1e{power}", values / 10.0**power)
