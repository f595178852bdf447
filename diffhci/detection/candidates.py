"""The sources of one epoch, each with its errors and its false-alarm probability."""

import dataclasses
import math
from typing import Any

import numpy as np
from scipy import ndimage

from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.quantities import plain_units
from diffhci.core.sky import offset_from_polar, polar_axes, polar_from_offset
from diffhci.core.tails import significance
from diffhci.detection.extended.light import FittedLight
from diffhci.detection.fitted_model import AbstractFittedModel
from diffhci.detection.sources import Sources, peak_offset
from diffhci.stats.false_alarm import DETECTED_BELOW, AbstractLookElsewhere

LISTED_BELOW = 0.5  # a peak is listed while noise is less likely than not to match it somewhere
MAX_FAINT = 10  # the most peaks that are listed without a fit in the frames


@plain_units
@dataclasses.dataclass(frozen=True)
class Candidate:
    """A peak of one epoch's map.

    Errors include those of the template, the star's position, north and the plate scale, where they are known.

    Attributes:
        flux: In the map's unit.
        sep_pa_corr: The correlation of the errors of separation and position angle.
        false_alarm_prob: That noise, or a clump of any extended light, gives so high a peak anywhere in the field.
        kind: ``point``; or ``extended``, for the brightest part of a disc or a galaxy and for a likely clump of it.
    """

    sep_mas: float
    pa_deg: float
    flux: float
    sep_mas_err: float
    pa_deg_err: float
    flux_err: float
    sep_pa_corr: float
    snr: float
    false_alarm_prob: float
    kind: str = dataclasses.field(default="point", kw_only=True)

    @property
    def offset_mas(self) -> np.ndarray:
        """The offset east and north of the star."""
        return offset_from_polar(self.sep_mas, self.pa_deg)


def candidate_columns(candidates: list[Candidate]) -> dict[str, Any]:
    return {field.name: [getattr(own, field.name) for own in candidates] for field in dataclasses.fields(Candidate)}


def list_candidates(
    empty: LikelihoodMap,
    bright: Sources,
    covariances: np.ndarray,
    template_error: np.ndarray,
    model: AbstractFittedModel,
    trials: AbstractLookElsewhere,
) -> list[Candidate]:
    """List the fitted sources, then the peaks of the map without them, each subtracted in turn; best first.

    Peaks are listed while noise is less likely than not to match them, but the best always is.
    ``template_error`` is the S/N that imperfect templates of the fitted sources could have left, and ``covariances``
    are theirs, as ``model`` gives them.
    """
    found = [_candidate(empty, own[1:], own[0], parts, trials) for own, parts in zip(bright, covariances, strict=True)]
    for _ in range(MAX_FAINT):
        discounted = empty.significance / np.hypot(1, template_error)
        index = int(np.nanargmax(discounted))
        chance = trials.false_alarm_prob(discounted.flat[index])
        if chance > LISTED_BELOW and any(own.false_alarm_prob <= chance for own in found):
            break
        offset_mas = peak_offset(empty.snr, model.field.grid, index)
        flux = float(empty.flux_at(offset_mas))
        found.append(describe(empty, offset_mas, flux, bright, model, trials))
        if chance > LISTED_BELOW:
            break
        empty = empty.without(offset_mas, flux)
    best, *others = sorted(found, key=lambda candidate: (candidate.false_alarm_prob, -candidate.snr))
    return [best, *(candidate for candidate in others if candidate.false_alarm_prob < LISTED_BELOW)]


def with_kinds(
    peaks: list[Candidate], empty: LikelihoodMap, extended: FittedLight | None, confused: np.ndarray
) -> list[Candidate]:
    """Mark the peaks that a clump explains, and add the brightest part of each patch of extended light.

    Such a part is no planet, so its false-alarm probability is one. Its flux is that within one PSF.
    """
    if extended is None:
        return peaks
    clumps = [own.false_alarm_prob > DETECTED_BELOW and empty.at(confused * 1.0, own.offset_mas) > 0.5 for own in peaks]
    found = [
        dataclasses.replace(own, kind="extended") if clump else own for own, clump in zip(peaks, clumps, strict=True)
    ]
    noise = extended.error(empty.sigma)
    snr = np.nan_to_num(extended.in_beam / noise)
    patches, count = ndimage.label(snr >= min(1, snr.max() / 2))
    for place in sorted(ndimage.maximum_position(snr, patches, range(1, count + 1)), key=lambda yx: -snr[yx])[
        :MAX_FAINT
    ]:
        (sep_mas, pa_deg), error_mas = polar_from_offset(empty.grid.offsets_mas()[place]), empty.fwhm_mas / 2
        errors = error_mas, math.degrees(error_mas / sep_mas), noise[place], 0
        values = sep_mas, pa_deg, extended.in_beam[place], *errors, snr[place], 1
        found.append(Candidate(*map(float, values), kind="extended"))
    return found


def describe(
    likelihood: LikelihoodMap,
    offset_mas: np.ndarray,
    flux: float,
    bright: Sources,
    model: AbstractFittedModel,
    trials: AbstractLookElsewhere,
) -> Candidate:
    """Return the candidate with this place and flux, given the ``bright`` sources that were fitted."""
    return _candidate(likelihood, offset_mas, flux, model.covariances(likelihood, offset_mas, flux, bright), trials)


def _candidate(
    likelihood: LikelihoodMap, offset_mas: np.ndarray, flux: float, covariances: Any, trials: AbstractLookElsewhere
) -> Candidate:
    sigma, dof = likelihood.sigma_at(offset_mas), likelihood.at(likelihood.degrees_of_freedom, offset_mas)
    sep_mas, pa_deg = polar_from_offset(offset_mas)
    to_polar = np.eye(3)
    to_polar[1:, 1:] = polar_axes(offset_mas[None])[0]
    covariance = to_polar @ np.add(*covariances) @ to_polar.T
    tie = likelihood.alignment
    radial = math.sqrt(covariance[1, 1] + tie.star_mas**2 + (tie.scale * sep_mas) ** 2)
    tangential = math.sqrt(covariance[2, 2] + tie.star_mas**2 + (math.radians(tie.north_deg) * sep_mas) ** 2)
    values = (
        sep_mas, pa_deg, flux,
        radial, math.degrees(tangential / sep_mas), math.sqrt(covariance[0, 0]),
        covariance[1, 2] / (radial * tangential), flux / sigma,
        trials.false_alarm_prob(float(significance(flux / sigma, dof))),
    )  # fmt: skip
    return Candidate(*map(float, values))
