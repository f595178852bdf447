"""Figures of an orbit search."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.sky import SkyGrid
from diffhci.report.sky_image import SNR_STYLE, show_sky
from diffhci.stacking.tracks import Track

_STAMPS_PER_ROW = 7


def _stamps(maps: Sequence[LikelihoodMap], track: Track) -> tuple[np.ndarray, SkyGrid]:
    fwhm_mas = max(m.fwhm_mas for m in maps)
    grid = SkyGrid.centred(4 * fwhm_mas, fwhm_mas / 6)
    return np.array([m.at(m.snr, grid.offsets_mas() + at) for m, at in zip(maps, track.offsets_mas, strict=True)]), grid


def search_figure(maps: Sequence[LikelihoodMap], track: Track, null_scores: np.ndarray) -> Figure:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    first, second, third = figure.subplots(1, 3)
    stamps, grid = _stamps(maps, track)
    weights = np.isfinite(stamps) * np.nan_to_num(np.abs(track.flux) / track.sigma)[:, None, None]
    norm = np.linalg.norm(weights, axis=0)
    stacked = np.nansum(weights * stamps, axis=0) / np.where(norm > 0, norm, np.nan)
    figure.colorbar(show_sky(first, stacked, grid, star=False, **SNR_STYLE), extend="both")
    first.set_title("S/N, stacked along the track")

    dates = [m.date() for m in maps]
    second.errorbar(dates, track.snr, 1, fmt="o", label="measured")
    second.plot(dates, track.flux / track.sigma, "_", markersize=16, color="black", label="at the fitted flux")
    second.axhline(0, color="0.6", linewidth=0.8)
    second.set(title="S/N in each epoch", xlabel="MJD")
    second.locator_params(axis="x", nbins=5)
    second.legend()

    third.hist(null_scores, bins=15, color="0.6", label=f"{len(null_scores)} searches of noise")
    third.axvline(track.score, color="C3", label="best track")
    third.set(title="Best score", xlabel="Score", ylabel="Searches")
    third.legend()
    return figure


def stamps_figure(maps: Sequence[LikelihoodMap], track: Track) -> Figure:
    columns, rows = min(len(maps), _STAMPS_PER_ROW), math.ceil(len(maps) / _STAMPS_PER_ROW)
    figure = Figure(figsize=(1.75 * columns + 0.8, 2.0 * rows), layout="constrained")
    stamps, grid = _stamps(maps, track)
    for k, (likelihood, stamp) in enumerate(zip(maps, stamps, strict=True)):
        axes = figure.add_subplot(rows, columns, k + 1)
        drawn = show_sky(axes, stamp, grid, star=False, **SNR_STYLE)
        axes.scatter(0, 0, s=330, facecolors="none", edgecolors="black")
        axes.set(xlabel="", ylabel="", xticks=[], yticks=[])
        axes.set_title(f"MJD {likelihood.date():.0f}", fontsize=10)
    figure.colorbar(drawn, ax=figure.axes, extend="both", shrink=0.9, aspect=12)
    return figure
