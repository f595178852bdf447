"""FLIP with the wavefront marginalised: one Gaussian model of every science and reference frame.

    frame = optical model + static image + modes @ amounts + noise

The static image is free in each pixel, and the amounts have Gaussian priors. Both are integrated out
together with the planet, so nothing is fitted to the science frames and then stopped early.
"""

import dataclasses
from typing import Any

import numpy as np
from scipy import fft, ndimage

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.gaussian import StackNoise
from diffhci.detection.field import Field
from diffhci.detection.marginalised import Marginalised
from diffhci.flip import references
from diffhci.flip.calibration import CalibratedModel, fit_stars, starlight, with_measured_errors
from diffhci.flip.companions import MAX_COMPANIONS, companion_modes, find_companions
from diffhci.flip.drift import Drift
from diffhci.flip.modes import STAR, Modes, principal_mixing
from diffhci.flip.scales import Group, Nuisance, by_group
from diffhci.optics.instrument import Instrument
from diffhci.optics.response import AbstractResponse
from diffhci.scene.nominal import optics_for
from diffhci.scene.psf_model import PSFModel
from diffhci.scene.screens import cosine_modes

MAX_SCIENCE_FRAMES = 8
_FIRST_ROUNDS, _LATER_ROUNDS = 3, 2
_MAX_LINEARISATIONS = 3
_SECOND_ORDER_CHI2 = 30.0
_LIBRARY_MODES = 12


@dataclasses.dataclass(frozen=True)
class FlipFit:
    """What the fit found besides the planets.

    Attributes:
        scales: The rms amount of each group of modes, in each science frame and each group of references.
        pattern_change: The share of the starlight by which pixels differ between science and reference frames.
        companions_px: Where sources were fitted in the references, as (x, y) from the star.
        linearisations: How often the optical model was expanded about the science frames.
        settled: Whether the last expansion left no significant second-order term.
    """

    drift: Drift
    scales: dict[str, np.ndarray]
    pattern_change: float
    companions_px: np.ndarray
    linearisations: int
    settled: bool


class Flip:
    """The references, made ready for the science frames. Calling it fits the nuisance to those frames' pixels.

    Attributes:
        field: The science frames, less their spikes.
        model: Their optical model, before any drift.
        groups: The indices of the references that are merged into each frame of the Gaussian model.
        shifts_px: How far each reference's residual was moved.
        fit: The result of the last call.
    """

    fit: FlipFit

    def __init__(
        self, science: Frames, calibration: CalibratedModel, response: AbstractResponse, spectrum: Any = None
    ) -> None:
        if len(science) > MAX_SCIENCE_FRAMES:
            raise InputError(
                f"flip takes up to {MAX_SCIENCE_FRAMES} science exposures, but there are {len(science)}. "
                "Reduce them in parts, or use --method flip-paper or klip."
            )
        # The static image takes the pixel response's place: unlike a fitted gain, it carries its own noise.
        optics = _optics_only(calibration.model)
        if calibration.reference is not None:  # the science frames may differ in capacitance or measured wavefront
            optics = optics.replace(optics=optics_for(science))
        self.model = fit_stars(optics, science, spectrum)
        images = starlight(self.model)
        light = np.mean(images - _backgrounds(self.model), axis=0)
        residuals = with_measured_errors(science, self.model).replace(data=science.good * (science.data - images))
        residuals = references.without_spikes(residuals, light, response.fwhm_mas)
        self.field = Field(science.masked(~residuals.good), response, high_pass=False)
        segments = Instrument.load(science.instrument).segments(len(optics.optics.axis_m))
        self._noise_level = np.median(residuals.sigma[residuals.good])
        self._modes = Modes.of(self.model[0], segments, np.hypot(self._noise_level, 0.01 * light))

        library, self.shifts_px = self._library(calibration, residuals, light)
        explaining = np.concatenate([*self._modes.images.values(), *self._sky_modes().values()])
        self.groups = references.screened(library, residuals, explaining, light)
        self._stack = Frames.concatenate([residuals, *(references.merged(library[group]) for group in self.groups)])
        self._empirical = self._empirical_modes(library[np.concatenate(self.groups)])
        static = references.merged(self._stack[len(science) :]).data[0]
        self._light = np.maximum(light + ndimage.median_filter(static, 3), light / 5)

    def __call__(self, data: np.ndarray) -> Marginalised:
        count, models, modes = len(data), [self.model[k] for k in range(len(data))], self._modes
        nuisance = Nuisance(self._stack, count, self._light, self.field.fwhm_px)
        # The part of the amounts that the optical model already holds to all orders stays in the residuals.
        taken = {name: np.zeros((count, len(modes.images[name]))) for name in (STAR, *modes.phase_nm)}
        extra: dict[str, Group] = {}
        groups, origin = self._groups(modes), self._origin(models, modes, taken)
        noise = nuisance.fit(self._residuals(data, origin), groups, _FIRST_ROUNDS)

        linearisations, settled = 1, False
        while True:
            residuals = self._residuals(data, origin)
            change = by_group(self._since_references(noise.amounts(residuals), noise), groups)
            steps = [{name: change[name][k] - taken[name][k] for name in taken} for k in range(count)]
            trial = [modes.moved(model, step) for model, step in zip(models, steps, strict=True)]
            change = {name: change[name] for name in taken}
            better = self._residuals(data, self._origin(trial, modes, change))
            second_order = better - residuals
            settled = np.sum(second_order * noise.solve(second_order)) < _SECOND_ORDER_CHI2
            if settled or linearisations == _MAX_LINEARISATIONS:
                break
            if not noise.log_likelihood(better) > noise.log_likelihood(residuals):
                settled = True  # the drift that fits is not the true one, and its square would only add error
                break
            models, taken, modes, linearisations = trial, change, modes.at(trial[0]), linearisations + 1
            groups, origin = self._groups(modes), self._origin(models, modes, taken)
            noise = nuisance.fit(self._residuals(data, origin), groups, _LATER_ROUNDS)

        places_px = np.zeros((0, 2))
        while len(places_px) < MAX_COMPANIONS:
            found_px = find_companions(self.field, noise, residuals, places_px)
            if not len(found_px):
                break
            places_px = np.vstack([places_px, found_px])
            in_references = (np.arange(len(self._stack)) >= count) * 1.0
            extra = {"companions": Group(companion_modes(self.field, places_px, self._light), in_references, False)}
            groups |= extra
            noise = nuisance.fit(residuals, groups, _LATER_ROUNDS)

        draws = self._since_references(noise.scatter(np.random.default_rng(0), 200), noise)
        mean = self._since_references(noise.amounts(residuals), noise)
        drift = Drift.of(*(modes.drift_nm(by_group(part, groups)) for part in (mean, draws)), self.model.optics)
        self.fit = FlipFit(drift, nuisance.scales, nuisance.pattern_change, places_px, linearisations, bool(settled))
        expected = origin + self._predicted(nuisance, groups, residuals).reshape(origin.shape)
        return Marginalised(self.field, noise, expected, data)

    def _residuals(self, data: np.ndarray, origin: np.ndarray) -> np.ndarray:
        stack = np.concatenate([self.field.frames.good * (data - origin), self._stack.data[len(data) :]])
        return stack.reshape(len(stack), -1).astype(float)

    @staticmethod
    def _origin(models: list[PSFModel], modes: Modes, taken: dict[str, np.ndarray]) -> np.ndarray:
        """The science frames at zero amounts, along the tangent to these models."""
        images = np.concatenate([starlight(model) for model in models])
        return images - sum(np.tensordot(amounts, modes.images[name], 1) for name, amounts in taken.items())

    def _since_references(self, amounts: np.ndarray, noise: StackNoise) -> np.ndarray:
        """The science frames' amounts less the references' mean. The static image hides any that all frames share."""
        count = len(self.field.frames)
        weights = np.einsum("kkp->k", noise.precision)[count:]
        return amounts[..., :count, :] - (weights / weights.sum() @ amounts[..., count:, :])[..., None, :]

    def _predicted(self, nuisance: Nuisance, groups: dict[str, Group], residuals: np.ndarray) -> np.ndarray:
        """The science frames' residuals as the references predict them. Only the static image ties the two."""
        count = len(self.field.frames)
        weighted = nuisance.model(groups, slice(count, None)).solve(residuals[count:])
        return np.einsum("klp,lp->kp", nuisance.covariance()[:count, count:], weighted)

    def _groups(self, modes: Modes) -> dict[str, Group]:
        everywhere = np.ones(len(self._stack))
        groups = {name: Group(images, everywhere, name != STAR) for name, images in modes.images.items()}
        groups |= {name: Group(images, everywhere) for name, images in self._sky_modes().items()}
        in_science = (np.arange(len(self._stack)) < len(self.field.frames)) * 1.0
        return groups | {name: Group(images, in_science) for name, images in self._empirical.items()}

    def _sky_modes(self) -> dict[str, np.ndarray]:
        bands = {"smooth sky": (0, 3.5), "rough sky": (3.5, 7)}
        shape, size = self.field.frames.shape, 0.2 * self._noise_level
        return {name: size * cosine_modes(shape, *cycles, falling=False) for name, cycles in bands.items()}

    def _library(self, calibration: CalibratedModel, science: Frames, light: np.ndarray) -> tuple[Frames, np.ndarray]:
        """Each reference's residual, at the science star's brightness and on its pixels, and how far it was moved."""
        if calibration.reference is None:  # all that is known of the static image is then the pixel response
            pattern = light * (np.asarray(calibration.model.shared("pixel_response").gain) - 1)
            sigma = np.full((1, *light.shape), 0.3 * self._noise_level)
            return science[0].replace(data=pattern[None], sigma=sigma), np.zeros((1, 2))
        model = _optics_only(calibration.model)
        frames, images = with_measured_errors(calibration.reference, model), starlight(model)
        stars = images - _backgrounds(model)
        ratios = (light.sum() / stars.sum(axis=(1, 2)))[:, None, None]
        scaled = frames.replace(data=ratios * frames.good * (frames.data - images), sigma=ratios * frames.sigma)
        scaled = references.without_spikes(scaled, ratios * stars, self.field.response.fwhm_mas)
        moved, shifts = zip(*(references.aligned(scaled[k], science, light) for k in range(len(scaled))), strict=True)
        return Frames.concatenate(moved), np.array(shifts)

    @staticmethod
    def _empirical_modes(library: Frames) -> dict[str, np.ndarray]:
        """How the static image may move or fade, and how the references' own differ from each other."""
        mean = references.merged(library)
        static = mean.data[0].astype(float)
        fine = static - ndimage.gaussian_filter(static, 1.0)
        shifts = [_slope(image, axis) for image in (static, fine) for axis in (0, 1)] + list(np.gradient(static))
        modes = {"static shifts": 0.02 * np.array(shifts)}
        if len(library) > 1:
            differences = library.good * (library.data - static)
            mixing = principal_mixing(differences / mean.sigma, 1e-6)[: min(len(library) - 1, _LIBRARY_MODES)]
            modes["library"] = 0.3 * np.tensordot(mixing, differences, 1) / np.sqrt(len(library))
        return modes


def _optics_only(model: PSFModel) -> PSFModel:
    """Without pixel response and drift, which the Gaussian model takes over."""
    return model.replace(pixel_response=0 * model.pixel_response, drift=0 * model.drift)


def _backgrounds(model: PSFModel) -> np.ndarray:
    return (np.asarray(model.sky_unit, float) * np.asarray(model.background))[:, None, None]


def _slope(image: np.ndarray, axis: int) -> np.ndarray:
    """The derivative of a Fourier shift, which is how frames are commonly aligned."""
    frequency = np.expand_dims(2j * np.pi * fft.rfftfreq(image.shape[axis]), 1 - axis)
    return fft.irfft(frequency * fft.rfft(image, axis=axis), image.shape[axis], axis=axis)
