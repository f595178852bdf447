"""From frames and a way of removing starlight to a calibrated map and its candidates."""

import dataclasses
import math
from typing import Any

import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.likelihood_map import LikelihoodMap, PointResponse
from diffhci.core.radial import radial_scatter
from diffhci.core.sky import SkyGrid, offset_from_polar
from diffhci.core.spline import fill_from_nearest, resample
from diffhci.detection import throughput as losses
from diffhci.detection.candidates import TEMPLATE_ERROR, Candidate, list_candidates
from diffhci.detection.false_alarm import FieldTrials
from diffhci.detection.field import Field
from diffhci.detection.matched_filter import MatchedFilter
from diffhci.detection.method import Method
from diffhci.detection.rescale import Rescaling, rescale
from diffhci.detection.sources import Sources, fit_sources, peak_offset, without_sources
from diffhci.detection.weights import pixel_weights

MAX_BRIGHT = 12
_BRIGHT_SNR = 4.7
_MIN_THROUGHPUT = 0.02
_STAMP_FWHM = 12


@dataclasses.dataclass(frozen=True)
class Detection:
    """One epoch's result.

    Attributes:
        residual_image: The weighted mean of the residual frames on the map's grid, sources included.
        probe_snr: The S/N of injected planets at each of the method's strengths.
        n_fitted: How many sources were fitted in the frames and left out of the noise.
    """

    map: LikelihoodMap
    candidates: list[Candidate]
    trials: FieldTrials
    residual_image: np.ndarray
    throughput: np.ndarray
    rescaling: Rescaling
    strength: int
    probe_snr: dict[int, float]
    n_fitted: int
    converged: bool


class _Tuned:
    """A method at the strength that sees deepest in ``data``, with the filter for its residuals."""

    def __init__(self, method: Method, field: Field, data: np.ndarray, rng: np.random.Generator) -> None:
        def filter_at(strength: int) -> MatchedFilter:
            residual = np.asarray(residuals(strength))
            if not np.any(np.abs(residual) > 1e-6 * np.abs(data)):
                raise InputError("Nothing is left after subtraction, not even noise. Is a frame its own reference?")
            return MatchedFilter(field, pixel_weights(field, data, residual))

        residuals, strengths = method(data), method.strengths
        self.method, self.strength, self.probe_snr = method, strengths[len(strengths) // 2], {}
        if len(strengths) > 1:
            self.probe_snr = losses.track_probes(method, data, residuals, filter_at(self.strength), rng)
            self.strength = max(self.probe_snr, key=self.probe_snr.__getitem__)
        self.residual = np.asarray(residuals(self.strength))
        self.matched = filter_at(self.strength)

    def subtract(self, data: Any) -> Any:
        return self.method(data)(self.strength)

    def scatter(self, snr: np.ndarray) -> np.ndarray:
        """The local noise of a raw S/N map, by a median that bright sources cannot inflate."""
        field = self.matched.field
        return radial_scatter(snr, field.grid.separations_mas(), 1.5 * field.response.fwhm_mas)

    def pattern(self, offset_mas: np.ndarray) -> np.ndarray:
        """A source's S/N map, relative to its own S/N. The peak is at the source, and is one."""
        snr = self.matched.snr(self.matched.field.planets(offset_mas[None], np.ones(1)))
        return np.nan_to_num(snr / _at(snr, self.matched.field.grid, offset_mas))

    def doubt(self, sources: Sources, scatter: np.ndarray) -> np.ndarray:
        """The S/N that errors in the sources' templates could leave at each position."""
        snr = self.matched.snr(self.matched.field.planets(sources[:, 1:], sources[:, 0]))
        return TEMPLATE_ERROR * np.abs(snr) / scatter

    def fit(self, sources: Sources) -> tuple[Sources, bool]:
        """Fit known sources, then add any other bright one, in turn. ``residual`` ends without them."""
        field, converged = self.matched.field, True
        while True:
            if len(sources):
                noise = _at(self.scatter(self.matched.snr(self.residual)), field.grid, sources[:, 1:])
                sources, self.residual, converged = fit_sources(self.subtract, self.matched, sources, noise)
            snr = self.matched.snr(self.residual)
            scatter = self.scatter(snr)
            standing_out = snr / scatter / np.hypot(1, self.doubt(sources, scatter))
            for source in sources:
                near = np.linalg.norm(field.grid.offsets_mas() - source[1:], axis=-1) < field.response.fwhm_mas
                standing_out[near] = np.nan
            if len(sources) == MAX_BRIGHT or not np.nanmax(standing_out) > _BRIGHT_SNR:
                return sources, converged
            # The brightest first: in the raw map a side lobe can never outshine its own source.
            index = int(np.nanargmax(np.where(standing_out > 0.7 * _BRIGHT_SNR, snr, np.nan)))
            offset_mas = peak_offset(snr, field, index)
            flux = _at(snr / np.sqrt(self.matched.a), field.grid, offset_mas)
            sources = np.vstack([sources, [flux, *offset_mas]])


def _at(plane: np.ndarray, grid: SkyGrid, offset_mas: np.ndarray) -> np.ndarray:
    return resample(np.pad(fill_from_nearest(plane), 8, mode="edge"), grid.pixel(offset_mas) + 8)


def detect(method: Method, field: Field, seed: int, **labels: Any) -> Detection:
    """Tune the method, fit the bright sources, and calibrate the map on what is left.

    The sources then return to the map at their fitted places and fluxes, so it is unbiased for them
    however the method treats bright planets. ``labels`` are fields of :class:`LikelihoodMap`.
    """
    frames, grid, fwhm_mas = field.frames, field.grid, field.response.fwhm_mas
    if not field.seen.any():
        raise InputError("No position round the star has enough good pixels to search.")
    rng = np.random.default_rng(seed)
    tuned = _Tuned(method, field, frames.data, rng)
    sources, converged = tuned.fit(np.zeros((0, 3)))
    if len(sources):
        tuned = _Tuned(method, field, without_sources(field, sources), rng)
        sources, converged = tuned.fit(sources)
    data, matched = without_sources(field, sources), tuned.matched
    if method.smooth:
        throughput = losses.linear_throughput(tuned.subtract, data, matched)
    else:
        throughput = losses.injected_throughput(tuned.subtract, data, tuned.residual, matched, rng)

    snr = np.where(throughput > _MIN_THROUGHPUT, matched.snr(tuned.residual), np.nan)
    if np.count_nonzero(np.isfinite(snr)) * grid.pixel_scale_mas**2 < 20 * fwhm_mas**2:
        raise InputError(
            f"Planets are subtracted with the star almost everywhere: the frames turn by only "
            f"{np.ptp(np.unwrap(frames.angle_deg, period=360)):.2g} degrees. Are the angles in degrees?"
        )
    sources_snr = sources[:, 0] * _at(np.sqrt(matched.a) * throughput / tuned.scatter(snr), grid, sources[:, 1:])
    noise = rescale(snr, grid, fwhm_mas, sources[:, 1:], sources_snr)
    sigma = np.where(np.isfinite(snr), noise.factor / (np.sqrt(matched.a) * throughput), np.nan)
    empty = LikelihoodMap(
        flux=snr / noise.factor * sigma,
        sigma=sigma,
        grid=grid,
        fwhm_mas=fwhm_mas,
        epoch_mjd=float(np.mean(frames.epoch_mjd)),
        band=frames.band,
        unit=field.response.unit,
        dof=noise.dof,
        rescaling=noise.factor,
        **labels,
    )
    sources = sources[np.isfinite(empty.sigma_at(sources[:, 1:]))]
    empty = dataclasses.replace(empty, response=_point_response(tuned, empty, sources[:, 1:]))
    trials = FieldTrials.of(empty)
    full = empty
    for flux, *offset_mas in sources:
        left = empty.at(empty.snr, offset_mas) * empty.sigma_at(offset_mas)
        full = full.without(offset_mas, left - flux)
    return Detection(
        map=full,
        candidates=list_candidates(empty, sources, tuned.doubt(sources, noise.factor), matched, trials),
        trials=trials,
        residual_image=_mean_on_sky(matched, tuned.residual + frames.data - data),
        throughput=np.where(empty.seen, throughput, np.nan),
        rescaling=noise,
        strength=tuned.strength,
        probe_snr=tuned.probe_snr,
        n_fitted=len(sources),
        converged=converged,
    )


def _point_response(tuned: _Tuned, empty: LikelihoodMap, sources_mas: np.ndarray) -> PointResponse:
    """Stamps at each fitted source, and at three places each on three rings."""
    field, grid = tuned.matched.field, empty.grid
    sep_mas = np.geomspace(field.response.inner_mas + empty.fwhm_mas, 0.7 * field.outer_mas, 3)
    spread = offset_from_polar(np.repeat(sep_mas, 3), np.arange(9) * 120 + np.repeat([0, 60, 0], 3))
    anchors_mas = np.vstack([sources_mas, spread[np.isfinite(empty.sigma_at(spread))]])
    half = min(math.ceil(_STAMP_FWHM * empty.fwhm_mas / grid.pixel_scale_mas), max(grid.shape))
    stamp_mas = SkyGrid.centred(half * grid.pixel_scale_mas, grid.pixel_scale_mas).offsets_mas()
    stamps = [resample(tuned.pattern(anchor), grid.pixel(anchor + stamp_mas)) for anchor in anchors_mas]
    return PointResponse(anchors_mas, np.array(stamps))


def _mean_on_sky(matched: MatchedFilter, residual: np.ndarray) -> np.ndarray:
    field = matched.field
    total, weight = np.zeros((2, *field.grid.shape))
    for k, (image, weights) in enumerate(zip(residual, matched.weights, strict=True)):
        on_sky = field.to_sky(weights, k, order=1)
        total += on_sky * field.to_sky(np.where(weights > 0, image, 0), k)
        weight += on_sky
    return total / np.where(weight > 0, weight, np.nan)
