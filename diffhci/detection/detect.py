"""From frames and a way of removing starlight to a calibrated map and its candidates."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.likelihood_map import LikelihoodMap, PointResponse
from diffhci.core.sky import SkyGrid, offset_from_polar
from diffhci.core.spline import resample
from diffhci.detection.candidates import Candidate, list_candidates
from diffhci.detection.extended import confusion
from diffhci.detection.false_alarm import FieldTrials
from diffhci.detection.field import Field
from diffhci.detection.rescale import Rescaling, rescale
from diffhci.detection.sources import Sources
from diffhci.detection.tuned import AbstractTuned

MIN_THROUGHPUT = 0.02
_STAMP_FWHM = 12


@dataclasses.dataclass(frozen=True)
class Detection:
    """One epoch's result.

    Attributes:
        residual_image: On the map's grid, with the sources, if the method makes one.
        sources: Those that were fitted in the frames and left out of the noise.
        unseen_sources: Others that were fitted, at places that the map leaves out.
        extended: Where there is light that is no point source. It counts as noise.
    """

    map: LikelihoodMap
    candidates: list[Candidate]
    trials: FieldTrials
    residual_image: np.ndarray | None
    throughput: np.ndarray
    rescaling: Rescaling
    tuned: AbstractTuned
    sources: Sources
    unseen_sources: Sources
    extended: np.ndarray
    converged: bool


def detect(tune: Callable[[Sources], AbstractTuned], field: Field, known: Sources, **labels: Any) -> Detection:
    """Tune the method, fit the bright sources, and calibrate the map on what is left.

    The sources then return to the map at their fitted places and fluxes, so it is unbiased for them
    however the method treats bright planets. ``known`` are sources to start from, and ``labels`` are
    fields of :class:`LikelihoodMap`.
    """
    frames, grid, fwhm_mas = field.frames, field.grid, field.response.fwhm_mas
    if not field.seen.any():
        raise InputError("No position round the star has enough good pixels to search.")
    tuned = tune(known)
    sources, extended, converged = tuned.fit(known)
    if len(sources) > len(known):
        tuned = tune(sources)
        sources, extended, converged = tuned.fit(sources)
    throughput = tuned.throughput(sources)

    snr = np.where(field.seen & (throughput * tuned.kept > MIN_THROUGHPUT), tuned.snr, np.nan)
    if np.count_nonzero(np.isfinite(snr)) * grid.pixel_scale_mas**2 < 20 * fwhm_mas**2:
        raise InputError(field.too_still())
    sources_snr = sources[:, 0] * tuned.at(np.sqrt(tuned.a) * throughput / tuned.scatter(snr), sources[:, 1:])
    noise = rescale(snr, grid, fwhm_mas, sources[:, 1:], sources_snr, 0 if extended.any() else tuned.model_dof)
    noise = dataclasses.replace(noise, factor=np.maximum(noise.factor, confusion(snr, extended, field)))
    sigma = np.where(np.isfinite(snr), noise.factor / (np.sqrt(tuned.a) * throughput), np.nan)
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
    doubt, seen = tuned.doubt(sources, noise.factor), np.isfinite(empty.sigma_at(sources[:, 1:]))
    sources, unseen_sources = sources[seen], sources[~seen]
    empty = dataclasses.replace(empty, response=_point_response(tuned, empty, sources[:, 1:]))
    trials = FieldTrials.of(empty)
    full = empty
    for flux, *offset_mas in sources:
        full = full.without(offset_mas, empty.flux_at(offset_mas) - flux)
    return Detection(
        map=full,
        candidates=list_candidates(empty, sources, doubt, tuned, trials),
        trials=trials,
        residual_image=tuned.image(np.vstack([sources, unseen_sources])),
        throughput=np.where(empty.seen, throughput * tuned.kept, np.nan),
        rescaling=noise,
        tuned=tuned,
        sources=sources,
        unseen_sources=unseen_sources,
        extended=extended,
        converged=converged,
    )


def _point_response(tuned: AbstractTuned, empty: LikelihoodMap, sources_mas: np.ndarray) -> PointResponse:
    """Stamps at each fitted source, and at three places each on three rings."""
    field, grid = tuned.field, empty.grid
    sep_mas = np.geomspace(field.response.inner_mas + empty.fwhm_mas, 0.7 * field.outer_mas, 3)
    spread = offset_from_polar(np.repeat(sep_mas, 3), np.arange(9) * 120 + np.repeat([0, 60, 0], 3))
    anchors_mas = np.vstack([sources_mas, spread[np.isfinite(empty.sigma_at(spread))]])
    half = min(math.ceil(_STAMP_FWHM * empty.fwhm_mas / grid.pixel_scale_mas), max(grid.shape))
    stamp_mas = SkyGrid.centred(half * grid.pixel_scale_mas, grid.pixel_scale_mas).offsets_mas()
    stamps = [resample(tuned.pattern(anchor), grid.pixel(anchor + stamp_mas)) for anchor in anchors_mas]
    return PointResponse(anchors_mas, np.array(stamps))
