"""The result of ``reduce``."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from astropy.table import Table
from matplotlib.figure import Figure

from diffhci.core.checks import check_count
from diffhci.core.device import as_pytree, on_host, traced
from diffhci.core.errors import InputError, check_known
from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.source import Source
from diffhci.detection.candidates import Candidate
from diffhci.detection.channel_maps import ChannelMaps
from diffhci.detection.extended.disc_fit import FIELDS, DiscFit, DiscLikelihood, fit_disc
from diffhci.detection.extended.light import wide_grid
from diffhci.flip.drift import Drift
from diffhci.inference.reduced_pixels import ReducedPixels
from diffhci.io.tables.files import result_table
from diffhci.learned.detector import Detector
from diffhci.optics.response import AbstractResponse
from diffhci.pipeline.epoch.engine import AbstractEngine, AbstractProducts, Origin
from diffhci.pipeline.epoch.extended_light import ExtendedLight
from diffhci.pipeline.epoch.frame_engine import FrameEngine
from diffhci.pipeline.epoch.free_flux import FreeFlux
from diffhci.pipeline.epoch.limit_options import LimitOptions
from diffhci.pipeline.epoch.limits import Limits
from diffhci.pipeline.epoch.measurement import Measurement
from diffhci.pipeline.epoch.nulls_result import Nulls
from diffhci.pipeline.epoch.reduction_files import write_files
from diffhci.pipeline.epoch.sources import as_sources, checked_disc
from diffhci.pipeline.result import AbstractResult, QuietRecord, Record
from diffhci.report import epoch_figures, page
from diffhci.scene.disc import Disc
from diffhci.stats.false_alarm import DETECTED_BELOW

_SAME_FWHM = 0.25  # how far a saved candidate may lie from itself, once the frames have been reduced again


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Reduction(AbstractResult):
    """One epoch's map, candidates and limits, from ``reduce``. ``search`` and ``fit`` take it in place of its map.

    One that was loaded reduces its input files again when it first needs their pixels, as ``measure`` does.

    Attributes:
        record: The settings, diagnostics and warnings.
        limit_options: The meaning of the limits that are saved.
        arguments: What a loaded copy needs to open the same inputs, or why it cannot.
    """

    products: AbstractProducts
    record: Record
    limit_options: LimitOptions
    arguments: Mapping[str, Any] | str = "it was not made by reduce itself"

    @property
    def map(self) -> LikelihoodMap:
        """The flux of a point source, and its error, at every position."""
        return self.products.findings.map

    @property
    def candidates(self) -> list[Candidate]:
        """The peaks of the map, best first. The best is always listed, however likely it is to be noise."""
        return self.products.findings.candidates

    @property
    def score(self) -> np.ndarray | None:
        """A learned method's score, on the map's grid. It ranks the candidates, and is no likelihood."""
        return self.products.findings.score

    @property
    def detector(self) -> Detector | None:
        """A learned method's trained network, which ``reduce`` takes for other frames of the same kind."""
        return self.products.findings.detector

    @property
    def drift(self) -> Drift | None:
        """The wavefront's change since the references, for the method that fits it: ``flip``."""
        return self.products.findings.drift

    @property
    def extended(self) -> ExtendedLight | None:
        """The image of a disc or a galaxy, with its errors, if there is any such light."""
        return self.products.findings.extended

    @property
    def nulls(self) -> Nulls | None:
        """The maps with no planet, if any were made. A loaded result has their table."""
        return self.products.findings.nulls

    @property
    def channels(self) -> ChannelMaps | None:
        """The map of each channel of a nuller or a spectral sequence. ``map`` is then of the template's peak flux."""
        return self.products.engine.channels

    @property
    def frames(self) -> Frames:
        """The science frames as the method took them: repaired, aligned and perhaps binned, in their own unit."""
        return self._of_frames.frames

    @property
    def response(self) -> AbstractResponse:
        """The response of ``frames`` to a point source.

        ``Scene(result.response, planets)(result.frames)`` is the planets' light.
        """
        return self._of_frames.detection.model.field.native_response

    @property
    def reference(self) -> Frames | None:
        """The frames of other stars, as they were read."""
        return self._of_frames.reference

    @property
    def origins(self) -> Mapping[Candidate, Origin]:
        """The variant that gave each candidate, where several methods, ranks or templates were tried."""
        return self._of_frames.origins if "tried" in self.record.settings else {}

    @property
    def _of_frames(self) -> FrameEngine:
        return self.products.engine.of_frames

    def measure(self, candidate: Candidate, *, draws: int = 4000, seed: int = 0) -> Measurement:
        """Return the posterior of a candidate's position, flux and any spectrum, with the star's place marginalised.

        Args:
            candidate: One of ``candidates``.
            draws: How many independent draws to make.
            seed: The seed of the draws.
        """
        if candidate not in self.candidates:
            raise InputError(f"measure takes one of this result's candidates, not {candidate!r}.")
        if candidate.kind != "point":
            raise InputError("measure is for a point source, but this one is extended. See extended and fit_disc.")
        check_count(2, draws=draws)
        engine = self.products.engine
        apart_mas = {own: np.linalg.norm(own.offset_mas - candidate.offset_mas) for own in engine.findings.candidates}
        if apart_mas[nearest := min(apart_mas, key=apart_mas.__getitem__)] > _SAME_FWHM * self.map.fwhm_mas:
            raise InputError(
                f"The inputs no longer give a candidate at {candidate.sep_mas:.0f} mas. Reduce them again."
            )
        return engine.measure(nearest, draws, seed)

    def filter(self, data: Any) -> LikelihoodMap:
        """Return the map of other pixels, with every choice of this reduction frozen.

        The settings, the pixels' weights, the errors and the positions of the fitted bright sources stay as they are.
        Those sources' fluxes, and what the method learns from the frames, such as KLIP's modes, come from ``data``. It
        needs a smooth method. It is a pure JAX function, in single precision, which passes through ``jit``, ``vmap``,
        ``jvp`` and ``grad``.

        Args:
            data: An array like ``frames.data``, which itself gives ``map.flux``.
        """
        return self._of_frames.filter(data)

    def fitted_filter(self) -> Callable[[Any], LikelihoodMap]:
        """Return :meth:`filter` as an immutable pytree, whose leaves are all the arrays that the reduction fitted.

        Pass it to a compiled function as an argument, and those arrays are not compiled into the code. It can be moved
        to another device with ``jax.device_put``, and it holds nothing else of the reduction.
        """
        return as_pytree(self.filter, self.frames.data.shape)

    def pixels(self) -> ReducedPixels:
        """Return the likelihood of the pixels, with the speckles marginalised, for a smooth method.

        It has a ``log_likelihood``, and ``fit`` takes it. It suits planets that overlap better than the map does.
        """
        self._of_frames.check_smooth("There is no likelihood for the pixels")
        return ReducedPixels.of(self._of_frames.detection)

    def free_flux(self) -> FreeFlux:
        """Return a nuller's planet and its spectrum, by the statistic that leaves each channel's flux free."""
        return self.products.engine.free_flux()

    def forward_model(self, image: Disc | Any) -> Any:
        """Return the S/N map of the frames less the fitted point sources, with this light added. It may be negative.

        Args:
            image: A ``Disc``, or the flux in each pixel of ``map.grid``, by which JAX can differentiate the result.
        """
        detection = self._of_frames.detection
        light = self._drawn(image)
        if traced(light):
            self._of_frames.check_smooth("JAX cannot transform the forward model")
        model, light = detection.model, jnp.asarray(light, "f4")
        with jax.enable_x64(False):
            snr = model.snr_of(
                detection.without_fitted().data + detection.extended_frames + model.field.light_of(light)
            )
            return snr * np.float32(np.where(detection.map.seen, 1 / detection.rescaling.factor, 0))

    def fit_disc(self, start: Disc | None = None, *, free: Sequence[str] | None = None) -> DiscFit:
        """Return the ring whose removal from the frames leaves the least, with its gain over a point source.

        Args:
            start: A first guess. The default is ``extended.ring``.
            free: The fields to fit. By default they are the first six, with ``ecc`` and ``aop_deg`` if ``start`` is
                eccentric, and with ``height`` if it has one.
        """
        if start is None and (self.extended is None or (start := self.extended.ring) is None):
            raise InputError("No ring was found in these frames. Give fit_disc a first guess, as a diffhci.Disc.")
        if not (isinstance(start, Disc) and checked_disc(start).flux > 0):
            raise InputError(f"fit_disc starts from a diffhci.Disc with a positive flux and radius, not {start!r}.")
        if free is None:
            free = [*FIELDS[:6], *["ecc", "aop_deg"] * bool(start.ecc), *["height"] * bool(start.height)]
        if not (free := list(dict.fromkeys([free] if isinstance(free, str) else free))):
            raise InputError("free names no field of the disc, so there is nothing to fit.")
        check_known("field of a disc", free, FIELDS)
        detection = self._of_frames.detection
        with jax.enable_x64(False):
            return fit_disc(detection, start, free)

    def disc_likelihood(self) -> Callable[[Any], Any]:
        """Return the log likelihood of a disc, up to a constant, as a function for optax or for ``numpyro.factor``.

        The function takes a ``Disc``, or an image of the flux in each pixel of ``map.grid``. It takes that light out of
        the frames, less their fitted point sources, and passes them through the whole method. JAX can compile and
        differentiate it if the method is smooth.
        """
        engine = self._of_frames
        with on_host():
            likelihood = DiscLikelihood.of(engine.detection)

        def log_likelihood(disc: Any) -> Any:
            if traced(image := self._drawn(disc)):
                engine.check_smooth("JAX cannot transform the likelihood of a disc in the frames")
            return -(likelihood.misfits(image) ** 2).sum() / 2

        return log_likelihood

    def _drawn(self, image: Disc | Any) -> Any:
        """Return the image of a disc, or an image that has the map's shape."""
        if isinstance(image, Disc):
            return checked_disc(image).image(wide_grid(self._of_frames.detection.model.field))
        if np.shape(image) != self.map.grid.shape:
            raise InputError(f"The image has shape {np.shape(image)}, but the map has {self.map.grid.shape}.")
        return image

    def rerun(self, science: Frames) -> Reduction:
        """Reduce other frames of the same kind, with the settings and the throughput that were found for these.

        It is several times faster than ``reduce``, and makes no nulls. A sequence's angles may be reordered.

        Args:
            science: Frames as ``read`` or ``Frames.from_arrays`` gives them.
        """
        return self._with(self._of_frames.rerun(science, record := self._quiet_record()), record)

    def inject(self, sources: Source | Sequence[Source]) -> Reduction:
        """Return the same reduction of these data with sources added. Zero flux gives this very result.

        Under a JAX transform of the sources, the result has only a ``map``, to which they add their linear response.

        Args:
            sources: One or a list of ``FixedSource`` or ``Planet``, with fluxes in the map's unit.
        """
        return self._with(self.products.engine.inject(as_sources(sources), record := self._quiet_record()), record)

    def _quiet_record(self) -> Record:
        first = self.record
        return QuietRecord(first.job, first.seed, dict(first.settings), diagnostics=dict(first.diagnostics))

    def _with(self, engine: AbstractEngine, record: Record) -> Reduction:
        return Reduction(engine, record, self.limit_options, "it was made by inject or rerun")

    def scatter(self) -> Limits:
        """Return the residuals' standard deviation, as the flux of a source that high. It is no detection limit."""
        return Limits(self.products.scatter())

    def limits(
        self,
        *,
        completeness: float = 0.5,
        false_alarm_prob: float | None = None,
        injections: int | None = None,
        subtract: Sequence[Any] = (),
        seed: int = 0,
    ) -> Limits:
        """Return the flux that is found with probability ``completeness``, with throughput and small-sample statistics.

        Args:
            completeness: The chance that a planet at the limit passes the threshold.
            false_alarm_prob: For the whole field. The default is the usual 5 sigma at each position; or for a learned
                method, whose limits are those of its network, 0.01.
            injections: How many planets to inject, to measure what is recovered. The default is 120 with a
                ``false_alarm_prob``. With none, the limit follows from the map's errors and the threshold.
            subtract: Candidates, measurements or sources that must not count as noise. Bright ones never do.
            seed: The seed of the injections.
        """
        options = LimitOptions(completeness, false_alarm_prob, injections, seed)
        return Limits(self.products.limits(options if self.score is None else options.for_a_learned_score(), subtract))

    def stated_limits(self, **changes: Any) -> Limits:
        """Return the limits with the meaning that ``reduce`` was asked for, but for these keywords of ``limits``."""
        return self.limits(**vars(self.limit_options) | changes)

    def aperture_curve(self, *, seed: int = 0) -> Table:
        """Return the classical 5-sigma curve from apertures in the residual image, to set beside published ones."""
        detection = self._of_frames.detection
        if detection.residual_image is None:
            raise InputError(f"{self._of_frames.job.method} makes no residual image to put apertures on. Use klip.")
        with jax.enable_x64(False):
            curve = detection.model.aperture_curve(np.random.default_rng(seed))
        columns = curve._asdict()
        if self.map.star_flux is not None:
            columns["contrast"] = curve.flux_limit / self.map.star_flux
        return result_table(columns, threshold_sigma=5.0, completeness=0.5, flux_unit=self.map.unit)

    def table(self) -> Table:
        """Return the candidates, best first, as in ``candidates.ecsv``."""
        return self.products.table()

    def headline(self) -> str:
        if not self.candidates:
            return "No peaks were sought, as the sources were injected under a JAX transform."
        best = self.candidates[0]
        count = sum(candidate.false_alarm_prob < DETECTED_BELOW for candidate in self.candidates)
        verdict = {0: "No detection", 1: "One detection"}.get(count, f"{count} detections")
        digits = 0 if self.map.fwhm_mas > 10 else 2
        return (
            f"{verdict}. The best peak is at {best.sep_mas:.{digits}f} mas, PA {best.pa_deg:.1f}: flux {best.flux:.3g} "
            f"+/- {best.flux_err:.2g} {self.map.unit}, S/N {best.snr:.1f}, "
            f"false-alarm probability {best.false_alarm_prob:.2g}."
        )

    def plot(self) -> Figure:
        """Draw a frame, the residual, the S/N map and any learned score."""
        marks = np.array([c.offset_mas for c in self.candidates])
        return epoch_figures.images_figure(*self.products.plotted(), self.map, marks, self.score)

    def _sections(self) -> list[page.Section]:
        return self.products.engine.sections(self)

    def _write_files(self, folder: Path) -> None:
        write_files(self, folder)
