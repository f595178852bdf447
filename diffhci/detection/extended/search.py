"""The search for extended light: a quick test of every map, and a fit where that test fails."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diffhci.detection.extended.decomposition import Decomposition
from diffhci.detection.extended.light import FittedLight
from diffhci.detection.extended.shapes import Shape, ShapeFilter
from diffhci.detection.extended.whitening import MapNoise
from diffhci.detection.fitted_model import BRIGHT_SNR, AbstractFittedModel, Learn
from diffhci.detection.sources import KnownSources

# These only decide whether shapes are worth passing through the method, whose chi-squared then judges them. They are
# pairs, for blobs and for rings. Speckles make blobs and never rings, so a blob alone must be the brighter.
_LEAST_SNR = 7.0, BRIGHT_SNR
_LEAST_SNR_OF_SOURCES = BRIGHT_SNR, BRIGHT_SNR  # a shape that would otherwise pass for planets
_SHARE_OF_PEAK = 0.87, 0.68  # a point source gives a blob up to 0.82 of its own S/N, and a ring up to 0.57
_PLAIN_SHARE = 1.15, 1.15  # two stars side by side give less than this
_RESOLVED_FWHM = 0.8  # a shorter blob is like a point source whose PSF is a little wrong

_ROUNDS = 4  # the most times that the method is fitted again, to frames from which more of the light is gone
_SETTLED = 0.2  # of the noise's power: a smaller change to the map would not change the method's choices


class ExtendedFit(NamedTuple):
    """Fitted light, the point sources beside it, and the way to fit the method to the frames less that light."""

    light: FittedLight
    known: KnownSources
    learn: Learn


class _Screen:
    """The quick test of one fitted model's maps for shapes that rival their highest peak."""

    def __init__(self, model: AbstractFittedModel, shortest_fwhm: float) -> None:
        self._noise = MapNoise.of(model, np.ones(1))
        self._filter = ShapeFilter(self._noise, model.field.grid, model.field.response.fwhm_mas, shortest_fwhm)

    def __call__(
        self, model: AbstractFittedModel, least: Sequence[float] = _LEAST_SNR, shares: Sequence[float] = _SHARE_OF_PEAK
    ) -> list[Shape]:
        snr = model.snr
        scatter = np.hypot(model.scatter(snr), model.template_error(model.sources, np.ones(1)))
        weights = self._noise.with_scatter(scatter).weights
        snr = np.nan_to_num(snr) * weights
        best = zip(self._filter.best(snr, model.root_a * weights, streaks=False), least, shares, strict=True)
        return [shape for (value, shape), lowest, share in best if value > max(lowest, share * snr.max())]


def plainly_extended(model: AbstractFittedModel) -> bool:
    """Return whether the brightest thing that is left in a map is no point source, so that none should be fitted."""
    return bool(_Screen(model, _RESOLVED_FWHM)(model, shares=_PLAIN_SHARE))


def suspects(model: AbstractFittedModel, shortest_fwhm: float = 0.0) -> list[Shape]:
    """Return any shapes that may explain what is left in a map, or some of the sources that were fitted.

    The two ends of a ring pass for planets, and leave little once they are subtracted. So the sources are put back:
    all of them, and all but the brightest.
    """
    screen = _Screen(model, shortest_fwhm)
    found, sources = screen(model), model.sources
    for count in range(min(len(sources), 2)):
        found += screen(model.without(sources[np.argsort(-model.own_snr())[:count]]), _LEAST_SNR_OF_SOURCES)
    return found


def fit_extended(learn: Learn, model: AbstractFittedModel, seeds: list[Shape], *, gently: bool) -> ExtendedFit | None:
    """Fit extended light and point sources together, in turn with the method and with its own fit of those sources.

    Learning the speckles from the frames less the disc is what ends self-subtraction (Flasseur et al. 2021, A&A 651,
    A62).

    Args:
        learn: It fits the method to the frames less some light.
        model: The method as it was fitted with no extended light, with the sources that it found.
        seeds: The shapes to try first.
        gently: Whether a gentler method has a look first, as one that has learnt a bright disc shows little of it.

    Returns:
        None if point sources alone do as well.
    """
    light, known, rivals = None, model.known, model.sources
    if gently and (gentle := model.gentlest()) is not None and (clear := suspects(gentle, _RESOLVED_FWHM)):
        light = (fit := Decomposition(gentle, None)).fitted(clear, gentle.sources)
        known = known if light is None else KnownSources(fit.points, known.spectra)
    if light is None and not seeds:
        return None
    for _ in range(_ROUNDS):
        if (earlier := light) is not None:
            model = learn(known._replace(extended=earlier.image)).fit_sources(known.rows, halt=lambda _: True).model
        if (light := (fit := Decomposition(model, earlier)).fitted(seeds, rivals)) is None:
            return None
        known, seeds = KnownSources(fit.points, model.known.spectra), []
        if earlier is not None and fit.change < _SETTLED:
            break
    assert light is not None and earlier is not None
    again, change = model.on(model.field.frames), light.image - earlier.image
    return ExtendedFit(light, known, lambda own: again(own._replace(extended=change)))
