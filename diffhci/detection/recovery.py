"""Planets injected near the threshold, a batch at a time, and the flux at which a given share of them is found."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from scipy import special

from diffhci.core.progress import track
from diffhci.core.tails import student_threshold
from diffhci.detection.fitted_model import AbstractFittedModel
from diffhci.detection.sources import KnownSources, peak_offset
from diffhci.stats.false_alarm import AbstractLookElsewhere

if TYPE_CHECKING:
    from diffhci.detection.detect import Detection

FEWEST_INJECTIONS = 20  # fewer could not fix the three terms of the gain, and the scatter about them

_BATCH = 8  # more would leave too little of the map to measure its noise
_APART_FWHM, _RING_FWHM = 4.0, 1.5  # so that no planet of a batch lies in another's wings or ring
_MATCH_FWHM = 0.75  # a fit this near is the injected planet; noise near the threshold moves it less
_MARGINS = (0.0, 2.0)  # above the threshold, in sigmas
_BRIGHTEST_SNR = 25.0  # very heavy tails can raise a threshold far beyond this, where a fit has no bias left to measure
_SLOPE_PRIOR = 0.1  # on the change of the gain over the field, and on the share of the noise that is kept
_NONE = KnownSources()


def threshold_sigma(trials: AbstractLookElsewhere, false_alarm_prob: float | None) -> float:
    return 5.0 if false_alarm_prob is None else trials.threshold(false_alarm_prob)


@dataclasses.dataclass(frozen=True)
class Recovery:
    """A planet's S/N as found is ``gain`` times its true one, plus an error drawn from ``errors``.

    Attributes:
        threshold_snr: What it must pass, at each position.
        errors: The map's own noise, with what the reduction adds to it.
        score_scatter: Of a planet's score, in its own units, where that is no S/N.
    """

    threshold_snr: Float[np.ndarray, "y x"]
    gain: Float[np.ndarray, "y x"]
    errors: Float[np.ndarray, " draw"]
    count: int
    score_scatter: float = 1.0

    def snr_needed(self, completeness: float) -> np.ndarray:
        """Return the true S/N at which this share is found. Past 2.5%, the errors' tails are taken to be Gaussian."""
        share = np.clip(1 - completeness, 0.025, 0.975)
        middle, error = np.quantile(self.errors, [0.5, share])
        if share != 1 - completeness:
            error = middle + (error - middle) * special.ndtri(1 - completeness) / special.ndtri(share)
        return np.maximum(self.threshold_snr - error, self.threshold_snr / 10) / self.gain


def measure_recovery(
    detection: "Detection", false_alarm_prob: float | None, count: int, rng: np.random.Generator
) -> Recovery:
    """Inject planets in batches, each of which goes through the reduction's own settings and search for sources."""
    empty = detection.empty
    dof = np.where(empty.seen, empty.degrees_of_freedom, np.nan)
    threshold_snr = student_threshold(threshold_sigma(detection.trials, false_alarm_prob), dof)
    model = detection.model.on(detection.without_fitted())(_NONE)
    rows = []
    for offsets_mas in track(list(injection_batches(detection, count, rng)), "Injecting"):
        snr = np.exp(empty.at(np.log(threshold_snr), offsets_mas)).clip(max=_BRIGHTEST_SNR)
        snr += rng.uniform(*_MARGINS, len(offsets_mas))
        planets = np.c_[snr * empty.sigma_at(offsets_mas), offsets_mas]
        found = (
            [_map_snr(detection, model, one) for one in planets]
            if model.linear
            else _found_snr(detection, model, planets)
        )
        rows.append(np.c_[snr, found, empty.at(empty.snr, offsets_mas), np.linalg.norm(offsets_mas, axis=-1)])
    true, found, noise, sep_mas = np.concatenate(rows).T

    # The noise at each place is known, so taking it out leaves little scatter for the gain to be measured in.
    middle, width = np.log(sep_mas).mean(), np.log(sep_mas).std() + 0.1
    design = np.c_[true, true * (np.log(sep_mas) - middle) / width, noise]
    prior = np.diag([0, 0.5 / _SLOPE_PRIOR, 0.5 / _SLOPE_PRIOR])
    gain, slope, kept = np.linalg.lstsq(np.vstack([design, prior]), np.r_[found, prior @ [1, 0, 1]])[0]
    places = (np.log(empty.grid.separations_mas().clip(sep_mas.min(), sep_mas.max())) - middle) / width
    own = rng.choice(empty.snr[np.isfinite(detection.rescaling.deviates)], (100_000 // len(true) + 1, len(true)))
    errors = kept * own + (found - design @ [gain, slope, kept])
    # Beside a bright source, a faint one must also stand out from the errors of its template.
    needed = threshold_snr * np.hypot(1, detection.template_error)
    return Recovery(needed, np.maximum(gain + slope * places, 0.05), errors.ravel(), len(true))


def injection_batches(detection: "Detection", count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield batches of offsets, even in separation.

    Those of a batch lie in different rings, so that none is another's noise.
    """
    empty, fwhm_mas = detection.empty, detection.map.fwhm_mas
    free = np.isfinite(detection.rescaling.deviates) & empty.seen
    offsets_mas = empty.grid.offsets_mas()[free]
    sep_mas = np.linalg.norm(offsets_mas, axis=-1)
    while count > 0:
        chances, batch = 1 / sep_mas, list[int]()
        while len(batch) < min(count, _BATCH) and chances.any():
            batch.append(k := rng.choice(len(chances), p=chances / chances.sum()))
            near = np.linalg.norm(offsets_mas - offsets_mas[k], axis=-1) < _APART_FWHM * fwhm_mas
            chances = np.where(near | (np.abs(sep_mas - sep_mas[k]) < _RING_FWHM * fwhm_mas), 0, chances)
        count -= len(batch)
        yield offsets_mas[batch] + rng.uniform(-0.45, 0.45, (len(batch), 2)) * empty.grid.pixel_scale_mas


def _map_snr(detection: "Detection", model: AbstractFittedModel, planet: np.ndarray) -> float:
    """Return the map's peak at an injected planet.

    Where the method is linear a fit finds the same, and each planet costs one filtering.
    """
    empty, raw = detection.empty, model.on(model.with_sources(planet[None]))(_NONE).snr
    snr = np.where(empty.seen, raw / detection.rescaling.factor, np.nan)
    near = np.where(empty.grid.separations_mas(planet[1:]) < _MATCH_FWHM * empty.fwhm_mas, snr, np.nan)
    return float(model.at(snr, peak_offset(snr, model.field.grid, int(np.nanargmax(near)))))


def _found_snr(detection: "Detection", model: AbstractFittedModel, planets: np.ndarray) -> np.ndarray:
    """Return the S/N of the source that is fitted at each planet's position, or else the map's highest there.

    A whole reduction would learn its filter again without the fitted sources, and so have the first map's errors.
    """
    again = detection.refitted(model.on(model.with_sources(planets))(_NONE))
    reach_mas, found = _MATCH_FWHM * again.map.fwhm_mas, []
    for offset_mas in planets[:, 1:]:
        near = again.sources[np.linalg.norm(again.sources[:, 1:] - offset_mas, axis=-1) < reach_mas, 0]
        around = np.nan_to_num(again.map.snr[again.map.grid.separations_mas(offset_mas) < reach_mas])
        found.append(near.max() / detection.empty.sigma_at(offset_mas) if len(near) else around.max())
    return np.array(found)
