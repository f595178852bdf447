"""A method that has been fitted to a sequence: its channels combined, and bright sources fitted through it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from scipy import linalg

from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.radial import radial_scatter
from diffhci.core.sky import polar_axes, polar_from_offset
from diffhci.core.spline import filled_at
from diffhci.core.tails import significance
from diffhci.detection.apertures import ApertureCurve, aperture_curve
from diffhci.detection.candidates import Candidate
from diffhci.detection.channel_maps import ChannelMaps, channel_maps
from diffhci.detection.choice import Choose, Make, channel_weights
from diffhci.detection.detect import Detection
from diffhci.detection.fitted_model import FADED_SNR, AbstractFittedModel, Learn, SourceDraws
from diffhci.detection.negative_companion import (
    NegativeCompanion,
    companion_covariance,
    companion_draws,
    negative_companion,
    settled_sources,
)
from diffhci.detection.probes import (
    STEP_FWHM,
    ChannelNoise,
    Losses,
    crosses,
    measure_losses,
    sampled,
    spiral,
)
from diffhci.detection.sequence import AdiSequence, Cube
from diffhci.detection.source_shapes import SourceShapes
from diffhci.detection.sources import KnownSources, Sources, apart_from, peak_offset
from diffhci.detection.statistic import Filtered, MeanSubtraction, Statistic

_MIXING_SNR = 5.0  # of the planets on which the channels' weights are chosen, which is near the threshold
_ENVELOPE_FWHM = 1.6  # the sigma of the envelope within which a measured PSF's errors lie
_SPLINE_ERROR = 0.003  # of a flux, from moving a PSF of four pixels to the FWHM by cubic splines
_FILLING_ERROR = 0.006  # of the flux of a source that peaks at twice the level of saturation, and more in proportion
_ODD_WIDTH = 0.15  # the user is warned of a larger change to the PSF's width
_BRIGHT_IN_PART = 5.0  # the significance from which a source that shows in one part of the band is fitted
_FILLED_FWHM = 2.5  # within this of the star, one source and its self-subtraction fill much of their ring
_TRIED_SHARE = 0.25  # of such a source is put back, which is faint enough to respond linearly


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedSequence(AbstractFittedModel):
    """A statistic with its settings chosen, and the weights that combine its channels.

    Attributes:
        make: Sets the same statistic up for other frames.
        b: That of each channel, for the frames less the known sources.
        weights: Those of each channel's S/N.
        mix: The weights that turn ``b`` into the raw S/N of a source with the template's spectrum.
        losses: The throughput of each channel and the width of a source's peak, once they have been measured.
        companions: The last fit of each source that has a spectrum of its own.
        settled: Whether each such source, as a row, has converged.
        rng: It places the planets on which the losses are measured.
    """

    field: AdiSequence
    make: Make
    statistic: Statistic
    b: Float[np.ndarray, "channel y x"]
    noise: ChannelNoise
    weights: Float[np.ndarray, " channel"]
    mix: Float[np.ndarray, "channel y x"]
    rng: np.random.Generator
    losses: Any = None
    companions: tuple[NegativeCompanion, ...] = ()
    settled: Mapping[tuple[float, ...], bool] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, choose: Choose, field: AdiSequence, rng: np.random.Generator, known: KnownSources) -> Self:
        """Choose the settings and the channels' weights on planets injected into the frames less the known sources."""

        shaped = functools.cache(lambda sequence: sequence.with_psf_shape(known.psf_shape).less_image(known.extended))

        def inject(*added: Any, sequence: AdiSequence = field) -> Cube:
            return shaped(sequence).less(known, *added)

        return cls._learnt(choose(inject, rng), shaped(field), known, None, rng=rng)

    @classmethod
    def _learnt(
        cls, make: Make, field: AdiSequence, known: KnownSources, weights: np.ndarray | None, **fields: Any
    ) -> Self:
        statistic = make(field, field.less(known))
        b = statistic.b(field.less(known), field.points_mas).reshape(-1, *field.grid.shape)
        noise = ChannelNoise.of(field, statistic.a, b)
        weights = _channel_weights(statistic, noise, b, known, fields["rng"]) if weights is None else weights
        mix = weights[:, None, None] / noise.scatter
        ideal = np.sum(mix * field.channels.spectrum[:, None, None] * noise.a, axis=0)
        a = np.where(field.seen & (ideal > 0), ideal * field.response.passed(field.grid.offsets_mas()), np.nan) ** 2
        return cls(
            field=field, known=known, a=a, smooth=statistic.smooth, make=make, statistic=statistic, b=b, noise=noise,
            weights=weights, mix=mix, **fields,
        )  # fmt: skip

    def on(self, frames: Frames) -> Learn:
        """Learn the speckles and the filter anew. The settings, the channels' weights and the throughput stay."""
        field, kept = dataclasses.replace(self.field, frames=frames), self.with_throughput()
        fields = {"rng": self.rng, "losses": kept.losses, "throughput": kept.throughput}
        return lambda known: self._learnt(self.make, field.less_image(known.extended), known, self.weights, **fields)

    def gentlest(self) -> Self | None:
        if self.field.references is not None or not self.field.turn_deg:
            return None

        def make(sequence: AdiSequence, cube: np.ndarray) -> Statistic:
            return Filtered(sequence, MeanSubtraction(sequence), 0, cube)

        return self._learnt(make, self.field, KnownSources(), None, rng=np.random.default_rng(0))

    def with_throughput(self) -> Self:
        if self.losses is not None:
            return self
        losses: Losses = measure_losses(self.statistic.b, self.injected, self.noise, self.mix, self.rng)
        model = dataclasses.replace(self, losses=losses, throughput=losses.throughput[0])
        if "shapes" in vars(self):  # they take a dozen passes, and do not depend on the throughput
            vars(model)["shapes"] = self.shapes
        return model

    @property
    def snr(self) -> np.ndarray:
        return np.where(np.isfinite(self.a), np.sum(self.mix * self.b, axis=0), np.nan)

    def snr_of(self, data: Any) -> Any:
        b = self.statistic.b(data, self.field.points_mas)
        return (b.reshape(self.mix.shape) * np.float32(self.mix)).sum(axis=0)

    def injected(self, *added: Any, sources: Sources | None = None) -> Cube:
        """Return the frames less the known sources, or less these, with the offsets and fluxes of any others added."""
        return self.field.less(self.known if sources is None else self.known.with_rows(sources), *added)

    def light(self, sources: Sources) -> np.ndarray:
        return self.field.light(sources[:, 1:], self.spectra(sources))

    def with_sources(self, sources: Sources) -> Frames:
        return self.field.frames.replace(data=self.field.with_sources(sources[:, 1:], self.spectra(sources)))

    def spectra(self, sources: Sources) -> Float[np.ndarray, "source channel"]:
        """Return the flux of some sources in each channel. Any but a known one has the template's spectrum."""
        return self.field.spectra(self.known.with_rows(sources))

    def without(self, sources: Sources) -> Self:
        b = self.statistic.b(self.injected(sources=sources), self.field.points_mas)
        return dataclasses.replace(self, known=self.known.with_rows(sources), b=b.reshape(self.b.shape))

    def null_snrs(self, angle_lists: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield raw S/N maps of the same residuals, less the known sources, with other angles for the exposures."""
        field = self.field
        for a, b in self.statistic.turned(self.injected(), map(field.at_angles, angle_lists)):
            snr = np.tensordot(self.weights, b.reshape(a.shape) / ChannelNoise.of(field, a, b).scatter, 1)
            yield np.where(snr != 0, snr, np.nan)

    def per_flux(self, offsets_mas: np.ndarray) -> Float[np.ndarray, "source channel"]:
        """Return each channel's S/N for a source of unit flux, before any loss to the method."""
        ideal = sampled(self.field, self.noise.a / self.noise.scatter, offsets_mas).T
        return ideal * self.field.response.passed(offsets_mas)[:, None]

    def levels_and_slopes(self, cube: Cube, offsets_mas: np.ndarray) -> tuple[Any, Any]:
        """Return the S/N ``[source, channel]``, and along a last axis its slopes outwards and across, per mas."""
        fwhm_mas = self.field.response.fwhm_mas
        points_mas = crosses(offsets_mas, fwhm_mas)
        snr = self.statistic.b(cube, points_mas) * sampled(self.field, 1 / self.noise.scatter, points_mas)
        snr = snr.reshape(len(snr), -1, 5).swapaxes(0, 1)
        return snr[..., 0], (snr[..., 1::2] - snr[..., 2::2]) / (2 * STEP_FWHM * fwhm_mas)

    def refitted(self, sources: Sources) -> tuple[Self, bool]:
        if len(self.b) == 1:
            start = sources[:0], sources[:, :1], sources[:, 1:], np.ones((1, 1))
            fluxes, offsets_mas, converged = settled_sources(self, *start)
            # If the fit strays, those that were out of the frames already do better to stay as they were.
            kept = np.isin(sources[:, :1], self.sources[:, 0]) & (not converged)
            return self.without(np.where(kept, sources, np.c_[fluxes, offsets_mas])), converged
        # Each takes many passes, so a source is not fitted again for the sake of a fainter one.
        model, sources = self, sources.copy()
        for k in (k for k, source in enumerate(sources) if tuple(source) not in self.settled):
            model, sources[k], converged = model._with_spectrum(np.delete(sources, k, axis=0), sources[k])
            model = dataclasses.replace(model, settled={**model.settled, tuple(sources[k]): converged})
        return model.without(sources), all(model.settled[tuple(source)] for source in sources)

    def _knowing(self, offset_mas: np.ndarray, spectrum: np.ndarray, *companions: NegativeCompanion) -> Self:
        known = self.known._replace(spectra=(*self.known.spectra, (offset_mas, spectrum)))
        return dataclasses.replace(self, known=known, companions=self.companions + companions)

    def _with_spectrum(self, others: Sources, source: np.ndarray) -> tuple[Self, np.ndarray, bool]:
        """Fit one source as the template times a smooth curve. Its flux is that of the template which fits best."""
        basis = self.field.spectral_basis
        amounts = np.linalg.lstsq(basis, self.spectra(source[None]).T)[0].T
        (amounts,), (offset_mas,), _ = settled_sources(self, others, amounts, source[None, 1:], basis)
        if np.linalg.norm(self.per_flux(offset_mas[None]) * (basis @ amounts)) < FADED_SNR:
            return self._knowing(offset_mas, basis @ amounts / source[0]), np.array([source[0], *offset_mas]), True
        found = negative_companion(self, others, basis @ amounts, offset_mas, basis)
        amounts = np.linalg.lstsq(basis, found.fluxes)[0] if found.converged else amounts
        information = np.linalg.norm(self.per_flux(offset_mas[None]).T * basis, axis=0) ** 2
        mean = max(np.average(amounts, weights=information), source[0] / 10)
        total = found.combined.sum()  # zero where the method leaves nothing of the source
        flux = np.clip(found.combined @ amounts / total if total else mean, mean / 20, 2 * mean)
        offset_mas = found.offset_mas if found.converged else offset_mas
        return self._knowing(offset_mas, basis @ amounts / flux, found), np.array([flux, *offset_mas]), found.converged

    def _next_source(self, least_snr: float) -> tuple[Self, np.ndarray | None]:
        """Look in each part of the band too, where alone a source unlike the template may stand out."""
        if len(self.b) > 1:
            field, basis, scatter = self.field, self.field.spectral_basis, self.scatter(self.snr)
            parts = np.where(np.isfinite(self.a), np.tensordot(basis.T, self.b / self.noise.scatter, 1), np.nan)
            best = np.fmax.reduce([part / self.scatter(part) for part in parts])
            standing_out = np.nan_to_num(best / np.hypot(1, self.template_error(self.sources, scatter)))
            samples = 2 * np.pi * field.grid.separations_mas() / field.response.fwhm_mas + 1
            if (standing_out := significance(standing_out, samples)).max() > _BRIGHT_IN_PART:
                offset_mas = peak_offset(best, field.grid, int(standing_out.argmax()))
                signals = self.per_flux(offset_mas[None]).T * basis
                levels = sampled(field, self.b / self.noise.scatter, offset_mas[None])[:, 0]
                amounts = (levels @ signals / (np.sum(signals**2, axis=0) + 1e-30)).clip(min=0)
                if self.known.spectrum_near(offset_mas, field.response.fwhm_mas) is None and amounts.any():
                    model = self._knowing(offset_mas, basis @ amounts / amounts.mean())
                    return model, np.array([amounts.mean(), *offset_mas])
        model, source = super()._next_source(least_snr)
        return model, self._ring_filler() if source is None and len(self.b) == 1 else source

    def _ring_filler(self) -> np.ndarray | None:
        """Find a bright source near the star that fills its ring, and so raises the noise that it must stand out from.

        The best peak there is fitted on trial, and judged by how a part of it shows in the frames without it.
        """
        field, sources, snr, scatter = self.field, self.sources, self.snr, self.scatter(self.snr)
        near = np.isfinite(snr) & (field.grid.separations_mas() < _FILLED_FWHM * field.response.fwhm_mas)
        standing_out = np.where(near, snr / scatter / np.hypot(1, self.template_error(sources, scatter)), 0)
        source = self._source_at(snr, int(standing_out.argmax()))[None]
        if standing_out.max() < FADED_SNR or not len(apart_from(source, sources, field.response.fwhm_mas)):
            return None
        trial, converged = self.refitted(np.vstack([sources, source]))
        flux, offset_mas, scatter = trial.sources[-1:, :1], trial.sources[-1, 1:], self.scatter(trial.snr)
        cube = trial.injected(offset_mas[None], _TRIED_SHARE * flux)
        shown = self.levels_and_slopes(cube, offset_mas[None])[0].item() / _TRIED_SHARE
        size = shown / self.at(scatter * np.hypot(1, self.template_error(sources, scatter)), offset_mas)
        return trial.sources[-1] if converged and size > self.statistic.sure_snr else None

    def own_snr(self) -> np.ndarray:
        return np.linalg.norm(self.spectra(self.sources) * self.per_flux(self.sources[:, 1:]), axis=1)

    @functools.cached_property
    def ideal_curvature(self) -> float:
        """The curvature of a source's peak over its height, per square mas, were nothing subtracted."""
        step_mas = STEP_FWHM * self.field.response.fwhm_mas
        return float(2 - self.field.filtered_psf(step_mas * np.eye(2)).sum()) / step_mas**2

    def pattern(self, offset_mas: np.ndarray) -> np.ndarray:
        return self.field.filtered_psf(self.field.grid.offsets_mas() - offset_mas)

    def _snr_of_sources(self, sources: Sources) -> np.ndarray:
        """Return an envelope, since a measured PSF is wrong between its rings too. Half of a source may survive."""
        grid, width_mas = self.field.grid, _ENVELOPE_FWHM * self.field.response.fwhm_mas
        peaks = sources[:, 0] * self.at(np.sqrt(self.a), sources[:, 1:]) / 2
        shapes = (np.exp(-((grid.separations_mas(at) / width_mas) ** 2) / 2) for at in sources[:, 1:])
        return sum((peak * shape for peak, shape in zip(peaks, shapes, strict=True)), np.zeros(grid.shape))

    def image(self, light: np.ndarray) -> np.ndarray | None:
        if (image := self.statistic.image(self.injected())) is None:
            return None
        return self.field.unit * (image + (self.field.image_of(light) if light.any() else 0))

    def channel_maps(self, detection: Detection) -> ChannelMaps | None:
        return channel_maps(detection, self) if len(self.b) > 1 else None

    def aperture_curve(self, rng: np.random.Generator) -> ApertureCurve:
        return aperture_curve(self.field, self.statistic.image, self.injected, rng)

    def draws(self, detection: Detection, candidate: Candidate, count: int, rng: np.random.Generator) -> SourceDraws:
        return companion_draws(detection, self, candidate.offset_mas, candidate.flux, count, rng)

    def slope_maps(self, snr: np.ndarray) -> Float[np.ndarray, "2 y x"]:
        """Return the slopes of an S/N map at every position, as :meth:`levels_and_slopes` takes them."""
        field, snr = self.field, np.where(np.isfinite(self.a), snr, np.nan)
        points_mas = crosses(field.grid.offsets_mas()[field.seen], field.response.fwhm_mas)
        values, slopes = filled_at(snr, field.grid.pixel(points_mas)).reshape(-1, 5), np.full((2, *snr.shape), np.nan)
        slopes[:, field.seen] = (values[:, 1::2] - values[:, 2::2]).T / (2 * STEP_FWHM * field.response.fwhm_mas)
        return slopes

    @functools.cached_property
    def roughness(self) -> Float[np.ndarray, "2 y x"]:
        """The scatter of the slopes over that of the S/N. It changes slowly, so wide rings measure it."""
        field, scatter = self.field, self.scatter(self.snr)
        sep_mas, width_mas = field.grid.separations_mas(), 5 * field.response.fwhm_mas
        level, *slopes = (
            radial_scatter(plane / scatter, sep_mas, width_mas) for plane in (self.snr, *self.slope_maps(self.snr))
        )
        return np.array(slopes) / level

    @functools.cached_property
    def shapes(self) -> SourceShapes:
        """The S/N round each known source, as a function of its shape."""
        return SourceShapes.of(self)

    def with_fitted_psf(self) -> KnownSources | None:
        if not len(self.sources) or (found := self.shapes.common_shape()) is None:
            return None
        return self.known._replace(psf_shape=found[0], rows=found[1])

    @functools.cached_property
    def overshoots(self) -> Float[np.ndarray, "source channel"]:
        """How far each known source passes the level of saturation, as a fraction of that level."""
        each = map(self.field.overshoots, self.sources[:, 1:], self.spectra(self.sources), strict=True)
        return np.reshape(list(each), (-1, len(self.b)))

    def report(self, diagnostics: dict[str, Any], warn: Callable[[str], None]) -> None:
        if (amounts := self.field.psf_shape.amounts).any():
            diagnostics["psf_shape_change"] = amounts
        if abs(amounts[0]) > _ODD_WIDTH:
            warn(
                f"The bright sources differ in width from the PSF by {amounts[0]:+.0%}, so it was given their shape. "
                "If they are resolved or double, give --fixed-psf."
            )
        for sep_mas, pa_deg in zip(*polar_from_offset(self.sources[self.overshoots.any(axis=1), 1:]), strict=True):
            warn(f"The source at {sep_mas:.0f} mas, PA {pa_deg:.0f} is saturated, so its flux comes from its wings.")

    def psf_covariance(self, offset_mas: np.ndarray) -> np.ndarray:
        """Return the covariance of a source's fractional flux, east and north that errors in the PSF give it."""
        covariance = np.diag([self.field.response.mean.flux_error**2 + _SPLINE_ERROR**2, 0, 0])
        index = self._fitted_at(offset_mas)
        return covariance if index is None else covariance + self.shapes.covariances(index)[1]

    def saturation_errors(self, offset_mas: np.ndarray) -> Float[np.ndarray, " channel"]:
        """Return the fractional error of a source's flux in each channel that filling in its saturated core gives."""
        index = self._fitted_at(offset_mas)
        return np.zeros(len(self.b)) if index is None else _FILLING_ERROR * self.overshoots[index]

    def _fitted_at(self, offset_mas: np.ndarray) -> int | None:
        """Return the index of the known source at an offset. Any other is too faint for its shape to matter."""
        near = np.linalg.norm(self.sources[:, 1:] - offset_mas, axis=1) < 1e-3 * self.field.response.fwhm_mas
        return int(near.argmax()) if near.any() and not self.exact_template else None

    def covariances(
        self, likelihood: LikelihoodMap, offset_mas: np.ndarray, flux: float, bright: Sources
    ) -> tuple[np.ndarray, np.ndarray]:
        """Count with the template's errors the noise that saturation adds, since the map knows of neither."""
        noise, units = self._noise_covariance(likelihood, offset_mas, flux), np.outer([flux, 1, 1], [flux, 1, 1])
        template = units * self.psf_covariance(offset_mas)
        if self.field.censoring is not None and (index := self._fitted_at(offset_mas)) is not None:
            template += np.diag(np.diag(units * self.shapes.covariances(index)[0] - noise).clip(min=0))
            template[0, 0] += (flux * self.saturation_errors(offset_mas).max()) ** 2
        return noise, template

    def _noise_covariance(self, likelihood: LikelihoodMap, offset_mas: np.ndarray, flux: float) -> np.ndarray:
        """Take a position's error as the noise's slope over the curvature of the source's peak."""
        sigma, axes = float(likelihood.sigma_at(offset_mas)), polar_axes(offset_mas[None])[0]
        for found in self.companions[::-1]:
            # A spectrum of its own leaves a source's place less certain.
            if np.linalg.norm(found.offset_mas - offset_mas) < 1e-3 * likelihood.fwhm_mas:
                assert likelihood.rescaling is not None
                whole = companion_covariance(self, found, float(likelihood.at(likelihood.rescaling, offset_mas)))
                return linalg.block_diag(sigma**2, whole[-2:, -2:])
        roughness, curvature = (
            sampled(self.field, planes, offset_mas[None])[:, 0] for planes in (self.roughness, self.losses.curvature)
        )
        errors_mas = roughness / curvature.clip(min=self.ideal_curvature / 4) * sigma / flux
        return linalg.block_diag(sigma**2, axes.T * errors_mas**2 @ axes)


def _channel_weights(
    statistic: Statistic, noise: ChannelNoise, b: np.ndarray, known: KnownSources, rng: np.random.Generator
) -> np.ndarray:
    """Return the weights of the channels' S/N that give injected planets the most."""
    if len(b) == 1:
        return np.ones(1)
    field = noise.sequence
    offsets_mas = spiral(field, rng)
    change = statistic.b(field.less(known, offsets_mas, noise.fluxes(offsets_mas, _MIXING_SNR)), offsets_mas)
    change -= statistic.b(field.less(known), offsets_mas)
    return channel_weights(noise, b, change * sampled(field, 1 / noise.scatter, offsets_mas))
