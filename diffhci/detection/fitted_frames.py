"""Methods for a few frames, whose residuals are kept whole and filtered with templates that change over the field."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import ndimage

from diffhci.core.device import traced
from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.radial import MEDIAN_OF_HALF_NORMAL, robust_scatter
from diffhci.core.sky import offset_from_polar, polar_axes, polar_from_offset
from diffhci.detection import throughput as losses
from diffhci.detection.field import Field
from diffhci.detection.fitted_model import TEMPLATE_ERROR, AbstractFittedModel, Learn, SourceDraws
from diffhci.detection.matched_filter import MatchedFilter
from diffhci.detection.method import FrameSubtraction
from diffhci.detection.outskirts import Outskirts
from diffhci.detection.source_fit import fit_negative_companions
from diffhci.detection.source_posterior import source_draws
from diffhci.detection.sources import KnownSources, Sources, without_sources
from diffhci.detection.weights import pixel_weights
from diffhci.optics.bank import TemplateBank
from diffhci.scene.template_errors import template_errors

if TYPE_CHECKING:
    from diffhci.detection.candidates import Candidate
    from diffhci.detection.detect import Detection

_OUTSIDE_SNR = 8.0  # higher than inside the field, as the noise there is not measured
_RIDGE = 1e-3  # keeps two sources at one position from throwing each other away
_CHANCE_SIGMA = 3.0  # the power of a few dozen pixels scatters, and only what passes this is taken as more noise
_NEIGHBOUR_FWHM = 3.0  # a fitted source this near to another is free in that one's errors


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AbstractFittedFrames(AbstractFittedModel):
    """A subtraction of whole frames, with the matched filter of its residuals.

    Attributes:
        residual: That of the frames less the known sources.
        outskirts: Gives the filter outside the searched field, which is made when it is first needed.
    """

    matched: MatchedFilter
    residual: np.ndarray
    outskirts: Callable[[], Outskirts]

    @classmethod
    def with_filter(cls, matched: MatchedFilter, **fields: Any) -> Self:
        """Return the model with these fields, and with those that follow from its filter."""
        shared: dict[str, Any] = {"field": matched.field, "a": matched.a, "filter_throughput": matched.throughput}
        return cls(matched=matched, outskirts=functools.cache(lambda: Outskirts(matched)), **shared, **fields)

    @abc.abstractmethod
    def subtract(self, data: Any) -> Any:
        """Return the residual frames of other pixels, with the same settings."""

    def cleaned(self) -> np.ndarray:
        """Return the residual frames as they are shown."""
        return self.residual

    @property
    def snr(self) -> np.ndarray:
        return self.matched.snr(self.residual)

    def snr_of(self, data: Any) -> Any:
        residual = self.subtract(data)
        return self.matched.b(residual if traced(residual) else np.asarray(residual)) / self.root_a

    def on(self, frames: Frames) -> Learn:
        """Keep the filter and the bad pixels too. Only the pixels' values and the dates may differ."""
        field, matched = copy.copy(self.field), self.matched
        field.frames = field.frames.replace(data=field.frames.good * frames.data, epoch_mjd=frames.epoch_mjd)

        def learn(known: KnownSources) -> Self:
            own = copy.copy(matched)
            own.field = field.less_image(known.extended)
            return dataclasses.replace(self, field=own.field, matched=own).without(known.rows)

        return learn

    def without(self, sources: Sources) -> Self:
        residual = np.asarray(self.subtract(without_sources(self.field, sources)))
        return dataclasses.replace(self, known=KnownSources(sources), residual=residual)

    def refitted(self, sources: Sources) -> tuple[Self, bool]:
        field, matched = self.field, self.matched
        raw = np.diag(matched.normal_equations(sources[:, 1:])[0]).reshape(-1, 3) ** -0.5
        sigma, width_mas = raw[:, :1] * self._noise_at(sources)[:, None], raw[:, 1:].mean(1, keepdims=True) / raw[:, :1]

        def leftover(sizes: np.ndarray, offsets_mas: np.ndarray) -> np.ndarray:
            residual = np.asarray(self.subtract(without_sources(field, np.c_[sizes * sigma, offsets_mas])))
            gram, (projected,) = matched.normal_equations(offsets_mas, residual)
            left = np.linalg.solve(gram + _RIDGE * np.diag(np.diag(gram)), projected).reshape(-1, 3) / sigma
            return np.c_[left[:, 0], np.einsum("sij,sj->si", polar_axes(offsets_mas), left[:, 1:]) / width_mas]

        scales = {"width_mas": width_mas, "fwhm_mas": field.response.fwhm_mas, "gain": 1.0}
        sizes, at_mas, converged = fit_negative_companions(leftover, sources[:, :1] / sigma, sources[:, 1:], **scales)
        return self.without(np.c_[sizes * sigma, at_mas]), converged

    def image(self, light: np.ndarray) -> np.ndarray:
        field, frames = self.field, self.cleaned() + light
        total, weight = np.zeros((2, *field.grid.shape))
        for k, (image, weights) in enumerate(zip(frames, self.matched.weights, strict=True)):
            on_sky = field.to_sky(weights, k, order=1)
            total += on_sky * field.to_sky(np.where(weights > 0, image, 0), k)
            weight += on_sky
        return total / np.where(weight > 0, weight, np.nan)

    def pattern(self, offset_mas: np.ndarray) -> np.ndarray:
        snr = self._snr_of_sources(np.array([[1, *offset_mas]]))
        return np.nan_to_num(snr / self.at(snr, offset_mas))

    def covariances(
        self, likelihood: LikelihoodMap, offset_mas: np.ndarray, flux: float, bright: Sources
    ) -> tuple[np.ndarray, np.ndarray]:
        """Invert the Fisher information of the source and its bright neighbours, which are free too."""
        matched, field = self.matched, self.field
        errors = []
        if not self.exact_template:
            errors = template_errors(field.response, field.frames, offset_mas, field.pointing_mas)
        apart_fwhm = np.linalg.norm(bright[:, 1:] - offset_mas, axis=-1) / likelihood.fwhm_mas
        neighbours_mas = bright[(apart_fwhm > 0.3) & (apart_fwhm < _NEIGHBOUR_FWHM), 1:]
        gram, projected = matched.normal_equations(np.vstack([offset_mas, neighbours_mas]), *errors)
        inverse, per_flux = np.linalg.inv(gram), np.array([1, 1 / flux, 1 / flux])
        shifts, inverse = flux * per_flux * (projected @ inverse[:, :3]), inverse[:3, :3]
        # The templates give the shape of the noise's covariance, and the map gives its size.
        noise = np.outer(per_flux, per_flux) * inverse * gram[0, 0] * likelihood.sigma_at(offset_mas) ** 2
        return noise, shifts.T @ shifts

    def draws(
        self, detection: "Detection", candidate: "Candidate", count: int, rng: np.random.Generator
    ) -> SourceDraws:
        return source_draws(detection, self, candidate, count, rng)

    def excess_noise(self) -> Any:
        """Weight the power that is too fine for any source by each position's template, as a sandwich variance does.

        A bad pixel rings once its frame has been shifted, and any side lobe that falls there then makes a peak. A
        finished image has no noise that is finer than its PSF.
        """
        field, weights = self.field, self.matched.weights
        if not field.frames.instrument:
            return 1.0
        whitened = self.matched.weigh(self.residual) / np.sqrt(weights.clip(min=1e-30))
        fine = whitened - ndimage.gaussian_filter(whitened, 1.0, axes=(1, 2))
        power = (fine**2 - weights * (TEMPLATE_ERROR * self.light(self.sources)) ** 2).clip(min=0)
        # One template serves for all positions: that of a source clear of the mask.
        clear_px = np.full(1, field.frames.room_px / 2)
        squared = np.tensordot(field.bank.weights(clear_px, clear_px)[:, 0, 0], field.bank.kernels, 1) ** 2
        bank = TemplateBank(squared[None], lambda x, y: np.ones((1, len(y), len(x))))
        ratio = field.scan(weights * power, bank) / np.where(np.isfinite(self.a), field.scan(weights, bank), np.nan)
        ratio /= self.scatter(ratio) * MEDIAN_OF_HALF_NORMAL
        return np.sqrt(np.fmax(ratio - _CHANCE_SIGMA * robust_scatter(ratio[np.isfinite(ratio)] - 1), 1))

    def own_snr(self) -> np.ndarray:
        information = [self.matched.normal_equations(source[None, 1:])[0][0, 0] for source in self.sources]
        excess = self.at(self.excess_noise() + np.zeros(self.a.shape), self.sources[:, 1:])
        return self.sources[:, 0] * np.sqrt(information) / (excess * self._noise_at(self.sources))

    def _noise_at(self, sources: Sources) -> np.ndarray:
        """Return the scatter of the raw S/N at each source, or for one outside the field, at its edge."""
        sep_mas, pa_deg = polar_from_offset(sources[:, 1:])
        inside_mas = offset_from_polar(np.minimum(sep_mas, self.field.outer_mas), pa_deg)
        return self.at(self.scatter(self.snr), inside_mas)

    def _snr_of_sources(self, sources: Sources) -> np.ndarray:
        return self.matched.snr(self.light(sources))

    def _outsider(self, least_snr: float) -> np.ndarray | None:
        if not self.field.frames.instrument:
            return None
        peak, source = self.outskirts().brightest(self.residual, self.sources[:, 1:])
        return source if peak > max(least_snr, _OUTSIDE_SNR * self._noise_at(source[None])[0]) else None


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedSubtraction(AbstractFittedFrames):
    """One of a family of subtractions, at the strength that sees deepest.

    Attributes:
        probe_snr: The S/N of injected planets at each of the family's strengths.
        rng: It places the planets on which a subtraction that is not smooth has its throughput measured.
    """

    family: FrameSubtraction
    strength: int
    probe_snr: Mapping[int, float]
    rng: np.random.Generator

    @classmethod
    def of(cls, family: FrameSubtraction, field: Field, rng: np.random.Generator, known: KnownSources) -> Self:
        """Choose the strength on injected planets, and weight the pixels by the residuals that it leaves."""

        def filter_at(strength: int) -> MatchedFilter:
            residual = np.asarray(residuals(strength))
            if not np.any(np.abs(residual) > 1e-6 * np.abs(data)):
                raise InputError("Nothing is left after subtraction, not even noise. Is a frame its own reference?")
            return MatchedFilter(field, pixel_weights(field, data, residual))

        field = field.less_image(known.extended)
        residuals = family(data := without_sources(field, known.rows))
        strength, probe_snr = family.strengths[len(family.strengths) // 2], {}
        if len(family.strengths) > 1:
            probe_snr = losses.track_probes(family, data, residuals, filter_at(strength), rng)
            strength = max(probe_snr, key=probe_snr.__getitem__)
        return cls.with_filter(
            filter_at(strength), residual=np.asarray(residuals(strength)), known=known, smooth=family.smooth,
            linear=family.smooth, family=family, strength=strength, probe_snr=probe_snr, rng=rng,
        )  # fmt: skip

    def subtract(self, data: Any) -> Any:
        return self.family(data)(self.strength)

    def with_throughput(self) -> Self:
        if self.throughput is not None:
            return self
        if np.array_equal(self.residual, data := without_sources(self.field, self.sources)):  # nothing is subtracted
            throughput = np.ones(self.field.grid.shape)
        elif self.smooth:
            throughput = losses.linear_throughput(self.subtract, data, self.matched)
        else:
            throughput = losses.injected_throughput(self.subtract, data, self.residual, self.matched, self.rng)
        return dataclasses.replace(self, throughput=throughput)
