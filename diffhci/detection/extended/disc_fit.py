"""The likelihood of a disc through a reduction, and the ring whose removal from the frames leaves the least."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float
from scipy import ndimage, optimize

from diffhci.core.device import traced
from diffhci.core.sky import SkyGrid
from diffhci.detection.detect import Detection
from diffhci.detection.extended.light import wide_grid, within_beam
from diffhci.detection.extended.whitening import MapNoise
from diffhci.detection.negative_companion import derivatives
from diffhci.scene.disc import Disc

FIELDS = tuple(own.name for own in dataclasses.fields(Disc))
_EVALUATIONS = 15  # it bounds the time, since each passes through the whole method
_FLUX_ERROR = 0.02  # of a response: sources from other optics than the model's come back this far off
_BLUR_FWHM = 0.12  # the sigma of a blur that widens the PSF by 4%, as jitter or an error in the colour may
_USUAL_HEIGHT = 0.03  # debris discs that have been resolved edge on have a few percent
_ON_THE_RING = 0.1  # of a ring's peak: a source on brighter light than this may be a part of it


class DiscFit(NamedTuple):
    """The ring that fits best. Chi-squared is that of the S/N map which each model leaves.

    Attributes:
        errors: The standard deviations of the disc's fields, which are zero for those that were fixed. They include
            those of a measured PSF's shape, and the map's errors of the star's position, north and the plate scale.
        gain_over_nothing: The fall in chi-squared from no disc to this one.
        gain_over_point: The same from the best point source, which has three fields.
    """

    disc: Disc
    errors: Disc
    gain_over_nothing: float
    gain_over_point: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DiscLikelihood:
    """The S/N map of some frames less a disc, under the noise that is left once the disc is gone.

    Attributes:
        data: The frames with all their extended light, and without any point source that is no part of it.
        template_error: The raw S/N that those sources may have left.
    """

    detection: Detection
    data: Float[np.ndarray, "frame y x"]
    template_error: Float[np.ndarray, "y x"]
    noise: MapNoise

    @classmethod
    def of(cls, detection: Detection, start: Disc | None = None) -> Self:
        """Take out the fitted sources. If no extended light was found, any that lie on ``start`` stay in."""
        model, sources = detection.model, detection.all_sources
        if detection.extended is None and start is not None:
            field = model.field
            beams = within_beam(
                np.asarray(start.image(field.grid)), field.response.fwhm_mas / field.grid.pixel_scale_mas
            )
            sources = sources[model.at(beams, sources[:, 1:]) < _ON_THE_RING * beams.max()]
        data = model.field.frames.data + detection.extended_frames - model.light(sources)
        error = model.template_error(sources, np.ones(1))
        return cls(detection, np.float32(data), error, MapNoise.of(model, np.hypot(model.scatter(model.snr), error)))

    @property
    def grid(self) -> SkyGrid:
        """The pixels on which a disc is drawn."""
        return wide_grid(self.detection.model.field)

    def left(self, light: Any) -> Any:
        """Return the raw S/N map of the frames less some light."""
        model = self.detection.model
        return model.snr_of(model.field.censored(self.data - (light if traced(light) else np.asarray(light))))

    def misfits(self, image: Float[Any, "y x"]) -> Float[Any, " sample"]:
        """Return the whitened map of the frames less an image, which is centred and has the map's pixel scale."""
        with jax.enable_x64(False):
            return self.noise.whitened(self.left(self.detection.model.field.light_of(image)))

    def measured_without(self, disc: Disc) -> Self:
        """Return the likelihood with the noise that is left once this disc is gone."""
        model = self.detection.model
        left = np.where(self.noise.weights > 0, self.left(model.field.light_of(disc.image(self.grid))), np.nan)
        return dataclasses.replace(
            self, noise=self.noise.with_scatter(np.hypot(model.scatter(left), self.template_error))
        )

    def nuisances(self, disc: Disc, *, flat: bool) -> Float[np.ndarray, "nuisance sample"]:
        """Return the misfits of a disc with the star's position and the PSF each wrong by one sigma, in every way.

        If the disc has been taken to be ``flat``, its true height is one more such error.
        """
        grid, field, likelihood = self.grid, self.detection.model.field, self.detection.map
        steps_px, image = likelihood.alignment.star_mas / grid.pixel_scale_mas * np.eye(2), np.asarray(disc.image(grid))
        images = [disc.image(dataclasses.replace(grid, star_xy=tuple(xy))) for xy in grid.star_xy + steps_px]
        images += [dataclasses.replace(disc, height=_USUAL_HEIGHT).image(grid)] if flat else []
        images += [image + (_BLUR_FWHM * likelihood.fwhm_mas / grid.pixel_scale_mas) ** 2 / 2 * ndimage.laplace(image)]
        lights = itertools.chain(map(field.light_of, images), (own.light_of(image) for own in field.with_wrong_psfs()))
        return np.array([self.noise.whitened(self.left(light)) for light in lights])


def fit_disc(detection: Detection, start: Disc, free: Sequence[str]) -> DiscFit:
    """Fit these fields of a negative disc by least squares. The noise is measured again once the disc is gone.

    The star's position, the PSF's shape and the height of a flat ring are then marginalised, to first order.
    """
    model, likelihood, fwhm_mas = detection.model, DiscLikelihood.of(detection, start), detection.map.fwhm_mas
    # For each field: a step over which the response is linear, and its bounds.
    steps, *bounds = np.array([
        (0.02 * start.flux, 0, np.inf), (0.05 * fwhm_mas, fwhm_mas / 2, np.inf), (0.05 * fwhm_mas, 0, np.inf),
        (0.5, 0, 180), (0.5, -np.inf, np.inf), (0.02, -0.95, 0.95),
        (0.005, -0.9, 0.9), (3, -np.inf, np.inf), (0.003, 0, 0.5), (0.1, 0, 3),
    ])[[FIELDS.index(name) for name in free]].T  # fmt: skip

    def disc_at(values: Any) -> Disc:
        return dataclasses.replace(start, **dict(zip(free, values, strict=True)))

    def misfits(values: Any) -> Any:
        return likelihood.misfits(disc_at(values).image(likelihood.grid))

    def of_a_point(source: Any) -> Any:
        return likelihood.noise.whitened(likelihood.left(model.field.planets(source[None, 1:], source[:1])))

    first = _fitted(
        misfits, np.clip([float(getattr(start, name)) for name in free], *bounds), steps, model.smooth, bounds
    )
    likelihood = likelihood.measured_without(disc_at(first.x))
    result = _fitted(misfits, first.x, steps, model.smooth, bounds)
    best = max(detection.candidates, key=lambda candidate: candidate.snr)
    point = _fitted(
        of_a_point, np.r_[best.flux, best.offset_mas], np.r_[best.flux_err, [0.1 * fwhm_mas] * 2], model.smooth
    )
    gains = np.array([np.sum(likelihood.noise.whitened(likelihood.left(0.0)) ** 2), 2 * point.cost]) - 2 * result.cost

    nuisances = likelihood.nuisances(disc_at(result.x), flat=not start.height and "height" not in free)
    design = np.vstack([result.jac.T * steps[:, None], nuisances - result.fun])
    # A field that the data cannot see has the error of a hundred steps.
    covariance = np.linalg.inv(design @ design.T + np.diag(np.where(np.arange(len(design)) < len(free), 1e-4, 1)))
    change, sizes = (own[: len(free)] * steps for own in (covariance @ design @ result.fun, np.diag(covariance) ** 0.5))
    disc, tie = (
        disc_at(np.clip(result.x - change * ~result.active_mask.astype(bool), *bounds).tolist()),
        detection.map.alignment,
    )
    if disc.ecc < 0:  # the fit may pass through zero
        disc = dataclasses.replace(disc, ecc=-disc.ecc, aop_deg=disc.aop_deg + 180)
    more = {"flux": _FLUX_ERROR * disc.flux, "radius_mas": tie.scale * disc.radius_mas, "pa_deg": tie.north_deg}
    errors = {name: math.hypot(size, more.get(name, 0)) for name, size in zip(free, sizes, strict=True)}
    return DiscFit(disc, Disc(**dict.fromkeys(FIELDS, 0.0) | errors), *gains.tolist())


def _fitted(
    misfits: Callable[[Any], Any], start: np.ndarray, steps: np.ndarray, smooth: bool, bounds: Any = (-np.inf, np.inf)
) -> Any:
    return optimize.least_squares(
        lambda at: np.asarray(misfits(at), float), start, lambda at: derivatives(misfits, at, steps, smooth=smooth),
        bounds, x_scale="jac", max_nfev=_EVALUATIONS, ftol=1e-4, xtol=1e-5,
    )  # fmt: skip
