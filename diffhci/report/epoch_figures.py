"""Figures of one epoch."""

from collections.abc import Sequence

import numpy as np
from astropy.table import Table
from matplotlib.axes import Axes
from matplotlib.colors import AsinhNorm

from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.limits import LimitCurve
from diffhci.core.sky import SkyGrid
from diffhci.detection.quick_look import QuickLook
from diffhci.report.plain_figure import Figure
from diffhci.report.sky_image import SNR_STYLE, show_sky


def images_figure(
    frames: Frames | None,
    residual: np.ndarray | None,
    likelihood: LikelihoodMap,
    marks_mas: np.ndarray,
    score: np.ndarray | None,
) -> Figure:
    """Draw a frame, the residual, the S/N map and any learned score.

    Without frames, the flux's error takes their place.
    """
    count = 2 + (residual is not None) + (score is not None)
    figure = Figure(figsize=(max(13, 4.3 * count), 4), layout="constrained")
    first, *second, third = figure.subplots(1, count)
    if frames is None:
        _draw_sigma(figure, first, likelihood)
    else:
        _draw_frame(figure, first, frames)
    if frames is not None and residual is not None:
        shown = np.where(likelihood.seen, residual, np.nan)
        reach = np.nanquantile(np.abs(shown), 0.995)
        drawn = show_sky(second[0], shown, likelihood.grid, cmap="RdBu_r", vmin=-reach, vmax=reach)
        figure.colorbar(drawn, shrink=0.85, extend="both", format="%.3g")
        second[0].set_title(f"Residual{_unit(frames)}")

    _draw_snr(figure, third if score is None else second[-1], likelihood)
    if score is not None:
        figure.colorbar(show_sky(third, score, likelihood.grid, **SNR_STYLE), shrink=0.85, extend="both")
        third.set_title("Learned score")
    third.scatter(*marks_mas.T, s=260, facecolors="none", edgecolors="black")
    for rank, mark_mas in enumerate(marks_mas, 1):
        third.annotate(str(rank), mark_mas, xytext=(8, 8), textcoords="offset points", weight="bold")
    return figure


def map_figure(likelihood: LikelihoodMap) -> Figure:
    """Draw a likelihood map's S/N and its error of flux."""
    figure = Figure(figsize=(9.5, 4), layout="constrained")
    first, second = figure.subplots(1, 2)
    _draw_snr(figure, first, likelihood)
    _draw_sigma(figure, second, likelihood)
    return figure


def extended_figure(
    brightness: np.ndarray, error: np.ndarray, deconvolved: np.ndarray, grid: SkyGrid, unit: str
) -> Figure:
    """Draw extended light: its surface brightness, its S/N, and the image before the PSF blurs it."""
    figure, snr = Figure(figsize=(13.5, 4), layout="constrained"), brightness / error
    sure = snr > np.nanmax(snr) / 2  # near the star the noise may outshine the light
    panels = {"Surface brightness": brightness, "S/N": snr, "Deconvolved": deconvolved}
    for axes, (title, image) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        drawn = show_sky(axes, image, grid, cmap="magma", vmin=0, vmax=1.1 * image[sure].max())
        figure.colorbar(drawn, shrink=0.85, label=f"{unit} per square arcsec" * (image is not snr))
        axes.set_title(title)
    return figure


def _draw_sigma(figure: Figure, axes: Axes, likelihood: LikelihoodMap) -> None:
    sigma, grid = np.where(likelihood.seen, likelihood.sigma, np.nan), likelihood.grid
    figure.colorbar(show_sky(axes, sigma, grid, norm="log"), shrink=0.85, label=likelihood.unit)
    axes.set_title("Error of the flux")


def _draw_snr(figure: Figure, axes: Axes, likelihood: LikelihoodMap) -> None:
    figure.colorbar(show_sky(axes, likelihood.snr, likelihood.grid, **SNR_STYLE), shrink=0.85, extend="both")
    axes.set_title("S/N")


def frames_figure(frames: Sequence[Frames]) -> Figure:
    """Draw the first frame of each stack."""
    figure = Figure(figsize=(4.5 * len(frames), 4), layout="constrained")
    for axes, own in zip(figure.subplots(1, len(frames), squeeze=False)[0], frames, strict=True):
        _draw_frame(figure, axes, own)
    return figure


def _draw_frame(figure: Figure, axes: Axes, frames: Frames) -> None:
    frame = np.where(frames.sigma[0] < np.inf, frames.data[0], np.nan)
    low, high = np.nanquantile(frame, [0.01, 0.9995])
    axes.set(title=f"Frame{_unit(frames)}", xlabel="x (pixel)", ylabel="y (pixel)", facecolor="0.85")
    stretch = AsinhNorm((high - low) / 30 or 1, low, high)
    figure.colorbar(axes.imshow(frame, origin="lower", cmap="magma", norm=stretch), shrink=0.85, format="%.3g")


def _unit(frames: Frames) -> str:
    return " (MJy/sr)" if frames.instrument else ""


def contrast_figure(curve: LimitCurve) -> Figure:
    """Draw a contrast curve."""
    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    _draw_limits(figure.subplots(), curve)
    return figure


def calibration_figure(curve: LimitCurve, likelihood: LikelihoodMap, throughput: np.ndarray) -> Figure:
    """Draw the limits, the throughput and the rescaling of the noise against separation."""
    figure = Figure(figsize=(13, 3.4), layout="constrained")
    first, second, third = figure.subplots(1, 3, width_ratios=(1.5, 1, 1), sharex=True)
    _draw_limits(first, curve)
    sep_mas = likelihood.grid.separations_mas()[likelihood.seen]
    for axes, plane, title in ((second, throughput, "Throughput"), (third, likelihood.rescaling, "Noise rescaled by")):
        values = np.asarray(plane)[likelihood.seen]
        axes.plot(sep_mas, values, ".", markersize=1.5)
        axes.set(title=title, xlabel="Separation (mas)", ylim=(0, 1.1 * max(values.max(), 1)))
        axes.grid(alpha=0.3)
    return figure


def _draw_limits(axes: Axes, curve: LimitCurve) -> None:
    axes.semilogy(curve.sep_mas, curve.flux_limit)
    title = f"{curve.threshold_sigma:.2g} sigma, {curve.completeness:.0%} complete"
    title, quantity = ("Residual scatter, not a limit", "Flux") if curve.is_scatter else (title, "Flux limit")
    axes.set(title=title, xlabel="Separation (mas)", ylabel=f"{quantity} ({curve.unit})")
    axes.grid(alpha=0.3, which="both")
    if (star := curve.star_flux) is not None:
        contrast = axes.secondary_yaxis("right", (lambda f: np.asarray(f) / star, lambda c: np.asarray(c) * star))
        contrast.set_ylabel("Contrast")


def nulls_figure(rates: Table, planes: Sequence[np.ndarray]) -> Figure:
    """Draw the null maps' false-alarm rates, and the histogram of any ``planes``, beside a Gaussian's."""
    figure = Figure(figsize=(10 if len(planes) else 5, 3.6), layout="constrained")
    *firsts, second = figure.subplots(1, 2 if len(planes) else 1, squeeze=False)[0]
    for first in firsts:
        values, edges = np.concatenate([plane[np.isfinite(plane)] for plane in planes]), np.linspace(-6, 6, 61)
        first.hist(values, edges.tolist(), density=True, histtype="step", log=True, label="Nulls")
        first.plot(edges, np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi), "k--", label="Gaussian")
        first.set(xlabel="Significance", ylabel="Density", ylim=(1 / len(values), 1))
        first.legend()
    levels, counted = rates["significance"], np.asarray(rates["peaks"]) > 0
    second.fill_between(levels, rates["false_alarm_prob_low"], rates["false_alarm_prob_high"], alpha=0.25)
    second.semilogy(levels, rates["false_alarm_prob"], "C0:", label="Extrapolated")
    second.semilogy(levels[counted], rates["false_alarm_prob"][counted], "C0o-", label="Nulls")
    second.semilogy(levels, rates["gaussian_false_alarm_prob"], "k--", label="Gaussian")
    second.set(xlabel="Significance", ylabel="False-alarm probability of the field", ylim=(1e-4, 1.5))
    second.legend()
    return figure


def rotation_figure(frames: Frames, look: QuickLook, unit: str) -> Figure:
    """Draw a frame with its compass, and quick reductions with the angles as read and negated."""
    figure = Figure(figsize=(14, 4.4), layout="constrained")
    first, *others = figure.subplots(1, 3)
    _draw_frame(figure, first, frames)
    first.plot(*frames.star_xy[0], "+", color="cyan", markersize=12)
    reach_mas = 0.35 * min(frames.shape) * frames.pixel_scale_mas[0]
    for name, xy in zip("EN", frames[0].pixel(reach_mas * np.eye(2)[:, None])[:, 0], strict=True):
        first.annotate(
            name, frames.star_xy[0], xy, color="cyan", arrowprops={"arrowstyle": "<-", "color": "cyan", "shrinkB": 40}
        )
    for axes, image, title in zip(others, look[1:], ("Angles as read", "Angles negated"), strict=True):
        drawn = show_sky(axes, image, look.grid, **SNR_STYLE)
        height, offset_mas = look.peak(image)
        axes.scatter(*offset_mas, s=260, facecolors="none", edgecolors="black")
        axes.set(title=f"{title}: peak {height:.1f}", xlabel=f"East ({unit})", ylabel=f"North ({unit})")
    figure.colorbar(drawn, shrink=0.85, extend="both", label="Over the ring's scatter")
    return figure
