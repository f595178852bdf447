"""From frames and a way of removing starlight to a calibrated map and its candidates."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from diffhci.core import derotation
from diffhci.core.device import on_host
from diffhci.core.errors import InputError
from diffhci.core.fitted_sources import FittedSources
from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import LikelihoodMap, PointResponse
from diffhci.core.sky import SkyGrid, offset_from_polar
from diffhci.core.spline import resample
from diffhci.core.tails import significance
from diffhci.detection.candidates import Candidate, list_candidates, with_kinds
from diffhci.detection.extended.light import FittedLight
from diffhci.detection.extended.search import fit_extended, plainly_extended, suspects
from diffhci.detection.field import Field
from diffhci.detection.fitted_model import AbstractFittedModel, Learn, SourceFit
from diffhci.detection.frozen_filter import FrozenFilter
from diffhci.detection.recovery import Recovery, measure_recovery
from diffhci.detection.sources import KnownSources, Sources, fractional
from diffhci.scene.disc import Disc
from diffhci.stats.false_alarm import AbstractLookElsewhere, FieldLookElsewhere
from diffhci.stats.rescale import Rescaling, rescale

MIN_THROUGHPUT = 0.02  # below this, an error in the throughput would be as large as the throughput itself
_STAMP_FWHM = 12  # holds the side lobes of JWST's Lyot stops
# Where the noise has tails of fewer than ten degrees of freedom, a fitted source below this significance may be a
# speckle. To leave it out of the noise would hide those tails.
_HEAVY_TAILS, _SURE_SIGMA = 0.1, 4.5
_MOST_CONFUSED = 0.7  # of a map: where extended light covers more, the rest is too little to show the tails


@dataclasses.dataclass(frozen=True, eq=False)
class Detection:
    """One epoch's result.

    Attributes:
        empty: The map less the fitted sources.
        template_error: The S/N that errors in their templates could leave at each position.
        sources: Those that were fitted in the frames and left out of the noise.
        covariances: Of each one's flux, east and north: that due to noise, and that due to its template.
        unseen_sources: Others that were fitted, at places that the map leaves out.
        extended: Any light that is no point source. The model's frames lack it.
        confused: Where that light adds more to a point source's error than the noise does.
        start: The sources that were known when the method was last set up.
        labels: Fields of the map that the data do not give.
        nulls: Maps of the same noise with no planet, which joined the estimate of its tails.
        score: Any plane other than the S/N by which the candidates are ranked, on the map's grid.
        scores: Its value at each candidate.
        detector: The network that gave it.
    """

    map: LikelihoodMap
    empty: LikelihoodMap
    template_error: np.ndarray
    candidates: list[Candidate]
    trials: AbstractLookElsewhere
    throughput: np.ndarray
    rescaling: Rescaling
    model: AbstractFittedModel
    sources: Sources
    covariances: Float[np.ndarray, "source 2 3 3"]
    unseen_sources: Sources
    extended: FittedLight | None
    confused: np.ndarray
    converged: bool
    start: KnownSources
    labels: Mapping[str, Any]
    nulls: Sequence[np.ndarray]
    score: np.ndarray | None = dataclasses.field(default=None, kw_only=True)
    scores: list[float] | None = dataclasses.field(default=None, kw_only=True)
    detector: Any = dataclasses.field(default=None, kw_only=True)

    @property
    def all_sources(self) -> Sources:
        """The fitted sources, whether or not the map shows their places."""
        return self.model.sources

    @functools.cached_property
    def residual_image(self) -> np.ndarray | None:
        """The residual image on the map's grid, with all the fitted light in it, if the method makes one."""
        with jax.enable_x64(False):
            light = self.model.light(self.all_sources)
            light += self.extended_frames
            return self.model.image(light)

    @functools.cached_property
    def extended_frames(self) -> Any:
        """The extended light in the frames, or zero."""
        with on_host():
            field = self.model.field
            return 0.0 if self.extended is None else field.frames.good * np.asarray(field.light_of(self.extended.image))

    def without_fitted(self) -> Frames:
        """Return the frames less all the fitted sources."""
        return self.model.with_sources(self.all_sources * [-1, 1, 1])

    @functools.cached_property
    def filter(self) -> FrozenFilter:
        """The map as a JAX function of the pixels, for a smooth method."""
        with on_host():
            return FrozenFilter.of(self.model, self.map, self.empty)

    @functools.cached_property
    def response(self) -> Callable[[Any, Any, Any], Array]:
        """A compiled function of frames, of faint light and of offsets: what that light adds to ``b`` there."""

        def response(data: Array, light: Array, offsets_mas: Array) -> Array:
            # The barrier keeps the compiler from reducing constant frames itself, which takes it minutes.
            change = jax.jvp(self.model.snr_of, (jax.lax.optimization_barrier(data),), (light,))[1]
            return derotation.spline_at(
                derotation.coefficients(change * self.model.root_a), *self.map.grid.pixel(offsets_mas).T
            )

        return jax.jit(response)

    def rerun(self, frames: Frames, added: Sources | None = None) -> Detection:
        """Reduce these frames, with faint changes or with the ``added`` sources, by the same settings and throughput.

        The same frames give the very same result. Like the model's own, they lack any extended light.
        """
        known = self.start if added is None else self.start.with_rows(np.vstack([self.start.rows, added]))
        fit, known = _with_sources(self.model.on(frames), known, expected=len(self.all_sources))
        return self._counted(calibrated(fit, self.extended, known, self.labels, self.nulls))

    def afresh(self, frames: Frames, known: KnownSources) -> Detection:
        """Do the same for frames that need not hold these sources, this extended light or this noise."""
        return self._counted(detect(self.model.on(frames), self.model.field, known, self.labels))

    def _counted(self, again: Detection) -> Detection:
        return again if isinstance(self.trials, FieldLookElsewhere) else again.counting(self.trials)

    def recovery(self, false_alarm_prob: float | None, count: int, seed: int) -> Recovery:
        """Inject this many planets near the threshold, and measure how they come back."""
        return measure_recovery(self, false_alarm_prob, count, np.random.default_rng(seed))

    def refitted(self, model: AbstractFittedModel) -> Detection:
        """Fit the clear peaks of another filter's frames at once, and calibrate its map as this one was."""
        model = dataclasses.replace(model, exact_template=True)
        return calibrated(
            model.fit_sources(model.clear_peaks()), self.extended, KnownSources(), self.labels, self.nulls
        )

    def with_nulls(self, nulls: Sequence[np.ndarray]) -> Detection:
        """Calibrate the map again, with these null maps in the estimate of its tails."""
        return calibrated(SourceFit(self.model, self.converged), self.extended, self.start, self.labels, nulls)

    def counting(self, trials: AbstractLookElsewhere) -> Detection:
        """Return the detection with false-alarm probabilities that use this look-elsewhere correction."""
        listed = list_candidates(self.empty, self.sources, self.covariances, self.template_error, self.model, trials)
        candidates = with_kinds(listed, self.empty, self.extended, self.confused)
        return dataclasses.replace(self, trials=trials, candidates=candidates)


def detect(
    learn: Learn, field: Field, known: KnownSources, labels: Mapping[str, Any], *, fit_psf: bool = False
) -> Detection:
    """Fit the method, fit the bright sources and any extended light through it, and calibrate the map on what is left.

    ``known`` are sources to start from. With ``fit_psf``, they may give the PSF another shape, unless there is
    extended light, whose remains would have a say in it.
    """
    if not field.seen.any():
        raise InputError("No position round the star has enough good pixels to search.")
    fit, known = _with_sources(learn, known, halt=plainly_extended)
    shaped = fit.model.with_fitted_psf() if fit_psf and not fit.halted else None
    # What a wrong PSF leaves is like blobs, so until it has been put right only rings are tried.
    seeds = [own for own in suspects(fit.model) if shaped is None or isinstance(own, Disc)]
    found = fit_extended(learn, fit.model, seeds, gently=True)
    if found is None and fit.halted:
        fit, known = _with_sources(learn, fit.model.known)
        shaped = fit.model.with_fitted_psf() if fit_psf else None
    if found is None and shaped is not None:
        del fit  # a model may be as large as the frames
        fit = learn(known := shaped).fit_sources(shaped.rows)
        found = fit_extended(learn, fit.model, suspects(fit.model), gently=False)
    if found is None:
        return calibrated(fit, None, known, labels, ())
    fit, known = _with_sources(found.learn, found.known)
    return calibrated(fit, found.light, known._replace(extended=None), labels, ())


def _with_sources(
    learn: Learn, known: KnownSources, *, expected: int = 0, halt: Callable[[Any], bool] = lambda _: False
) -> tuple[SourceFit, KnownSources]:
    """Fit the method and the bright sources. Also return those that were known when the method was last fitted.

    It is fitted again if more are found than were ``known`` or ``expected``.
    """
    fit = learn(known).fit_sources(known.rows, halt=halt)
    if len(fit.model.sources) > max(len(known.rows), expected) and not fit.halted:
        known = fit.model.known
        del fit
        fit = learn(known).fit_sources(known.rows, halt=halt)
    return fit, known


def calibrated(
    fit: SourceFit,
    extended: FittedLight | None,
    start: KnownSources,
    labels: Mapping[str, Any],
    nulls: Sequence[np.ndarray],
) -> Detection:
    """Measure the throughput and the noise, and return the sources to the map at their fitted places and fluxes.

    So the map is unbiased for them, however the method treats bright planets.
    """
    model = fit.model.with_throughput()
    field, sources, throughput = model.field, model.sources, model.throughput
    frames, grid, fwhm_mas = field.frames, field.grid, field.response.fwhm_mas
    snr = np.where(
        field.seen_or_saturated(sources[:, 1:]) & (throughput * model.filter_throughput > MIN_THROUGHPUT),
        model.snr,
        np.nan,
    )
    if np.count_nonzero(np.isfinite(snr)) * grid.pixel_scale_mas**2 < 20 * fwhm_mas**2:
        raise InputError(field.too_still())
    confusion = np.zeros(grid.shape) if extended is None else extended.confusion(np.sqrt(model.a) * throughput)
    confused, excess = confusion > (scatter := model.scatter(snr)), model.excess_noise()
    even = (snr if extended is None else extended.as_noise(snr, scatter, confused)) / excess
    noise = _noise(model, even, nulls, confused)
    noise = dataclasses.replace(noise, factor=np.hypot(excess * noise.factor, confusion))
    sigma = np.where(np.isfinite(snr), noise.factor / (np.sqrt(model.a) * throughput), np.nan)
    empty = LikelihoodMap(
        flux=snr / noise.factor * sigma,
        sigma=sigma,
        grid=grid,
        fwhm_mas=fwhm_mas,
        epoch_mjd=float(np.mean(frames.epoch_mjd)),
        band=frames.band,
        unit=field.response.unit,
        name=f"{frames.band} map of MJD {frames.epoch_mjd.mean():.4f}".strip(),
        dof=noise.dof,
        rescaling=noise.factor,
        **labels,
    )
    template_error, seen = model.template_error(sources, noise.factor), np.isfinite(empty.sigma_at(sources[:, 1:]))
    sources, unseen_sources = sources[seen], sources[~seen]
    empty = dataclasses.replace(empty, response=_point_response(model, empty, sources[:, 1:]))
    covariances = np.reshape([model.covariances(empty, own[1:], own[0], sources) for own in sources], (-1, 2, 3, 3))
    trials = FieldLookElsewhere.of(empty, noise.tails.steepening)
    full = empty
    for flux, offset_mas in zip(sources[:, 0], sources[:, 1:], strict=True):
        full = full.without(offset_mas, empty.flux_at(offset_mas) - flux)
    detection = Detection(
        map=dataclasses.replace(full, fitted=_fitted(full, sources, covariances)),
        empty=empty,
        template_error=template_error,
        candidates=[],
        trials=trials,
        throughput=np.where(empty.seen, throughput * model.filter_throughput, np.nan),
        rescaling=noise,
        model=model,
        sources=sources,
        covariances=covariances,
        unseen_sources=unseen_sources,
        extended=extended,
        confused=confused,
        converged=fit.converged,
        start=start,
        labels=labels,
        nulls=nulls,
    )
    return detection.counting(trials)


def _noise(model: AbstractFittedModel, snr: np.ndarray, nulls: Sequence[np.ndarray], confused: np.ndarray) -> Rescaling:
    """Measure the noise without the fitted sources.

    Where its tails are heavy, those that may well be speckles count as noise too.
    """
    confused = confused & (confused.sum() < _MOST_CONFUSED * np.isfinite(snr).sum())
    grid, fwhm_mas, places_mas = model.field.grid, model.field.response.fwhm_mas, model.sources[:, 1:]
    model_dof, raw = model.model_dof, np.sqrt(model.a) * model.throughput
    sizes = model.sources[:, 0] * model.at(raw / model.scatter(snr), places_mas)
    noise = rescale(snr, grid, fwhm_mas, places_mas, sizes, model_dof, nulls, confused)
    heights = model.sources[:, 0] * model.at(raw, places_mas)
    factor, dof, tails = (model.at(plane, places_mas) for plane in (noise.factor, noise.dof, noise.tails.inverse_dof))
    uncertain = (tails > _HEAVY_TAILS) & (significance(heights / factor, dof) < _SURE_SIGMA)
    if not uncertain.any():
        return noise
    for height, offset_mas in zip(heights[uncertain], places_mas[uncertain], strict=True):
        snr = snr + height * model.pattern(offset_mas)
    return rescale(snr, grid, fwhm_mas, places_mas[~uncertain], sizes[~uncertain], model_dof, nulls, confused)


def _point_response(model: AbstractFittedModel, empty: LikelihoodMap, sources_mas: np.ndarray) -> PointResponse:
    """Return stamps at each fitted source, and at three places each on three rings."""
    field, grid = model.field, empty.grid
    sep_mas = np.geomspace(field.response.inner_mas + empty.fwhm_mas, 0.7 * field.outer_mas, 3)
    spread = offset_from_polar(np.repeat(sep_mas, 3), np.arange(9) * 120 + np.repeat([0, 60, 0], 3))
    anchors_mas = np.vstack([sources_mas, spread[np.isfinite(empty.sigma_at(spread))]])
    if not len(anchors_mas):  # only a narrow ring is seen
        anchors_mas = grid.offsets_mas()[empty.seen][[empty.seen.sum() // 2]]
    half = min(math.ceil(_STAMP_FWHM * empty.fwhm_mas / grid.pixel_scale_mas), max(grid.shape))
    stamp_mas = SkyGrid.centred(half * grid.pixel_scale_mas, grid.pixel_scale_mas).offsets_mas()
    stamps = [resample(model.pattern(anchor), grid.pixel(anchor + stamp_mas)) for anchor in anchors_mas]
    return PointResponse(anchors_mas, np.array(stamps))


def _fitted(likelihood: LikelihoodMap, sources: Sources, covariances: np.ndarray) -> FittedSources | None:
    """Return the sources whose errors are known, as the map's likelihood takes them."""
    known = np.linalg.eigvalsh(np.nan_to_num(whole := fractional(covariances.sum(axis=1), sources)))[:, 0] > 0
    if not known.any():
        return None
    flux, offsets_mas = sources[known, 0], sources[known, 1:]
    snr, share = flux / likelihood.sigma_at(offsets_mas), flux / likelihood.flux_at(offsets_mas)
    return FittedSources.of(offsets_mas, share, snr[:, None, None] ** 2 * whole[known], likelihood.fwhm_mas)
