"""The engine behind a reduction of frames, by any method."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from astropy.table import Table

from diffhci.core.device import traced
from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.limits import LimitMap
from diffhci.core.source import Source
from diffhci.core.tails import significance
from diffhci.detection.candidates import Candidate
from diffhci.detection.channel_maps import ChannelMaps
from diffhci.detection.detect import Detection
from diffhci.detection.limits import flux_limits, residual_scatter
from diffhci.detection.recovery import Recovery
from diffhci.detection.sources import KnownSources, apart_from
from diffhci.flip.drift import Drift
from diffhci.pipeline.epoch.diagnosis import diagnose
from diffhci.pipeline.epoch.engine import AbstractEngine, EpochFindings, Origin
from diffhci.pipeline.epoch.extended_light import ExtendedLight
from diffhci.pipeline.epoch.job import Job
from diffhci.pipeline.epoch.limit_options import LimitOptions, unfitted
from diffhci.pipeline.epoch.measurement import MeasuredSpectrum, Measurement
from diffhci.pipeline.epoch.nulls_result import Nulls
from diffhci.pipeline.epoch.sources import source_rows
from diffhci.pipeline.result import Record
from diffhci.report import epoch_figures, page, wavefront_figures

if TYPE_CHECKING:
    from diffhci.pipeline.epoch.reduction import Reduction


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FrameEngine(AbstractEngine):
    """A detection in frames, with the job that made it, so that it can be repeated on other pixels."""

    detection: Detection
    job: Job
    reference: Frames | None
    drift: Drift | None = None
    nulls: Nulls | None = None
    origins: Mapping[Candidate, Origin] = dataclasses.field(default_factory=dict)
    _recoveries: dict[Any, Recovery | None] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def findings(self) -> EpochFindings:
        own = self.detection
        extended = None if own.extended is None else ExtendedLight.of(own.extended, own.empty)
        return EpochFindings(own.map, own.candidates, own.score, own.detector, self.drift, self.nulls, extended)

    @property
    def of_frames(self) -> Self:
        return self

    @property
    def frames(self) -> Frames:
        """The frames as the method took them, in their own unit."""
        field = self.detection.model.field
        if field.unit == 1 and self.detection.extended is None:
            return field.frames
        return field.frames.replace(data=field.unit * (field.frames.data + self.detection.extended_frames))

    @functools.cached_property
    def channels(self) -> ChannelMaps | None:
        return self.detection.model.channel_maps(self.detection)

    def measure(self, candidate: Candidate, draws: int, seed: int) -> Measurement:
        if origin := self.origins.get(candidate):
            return origin.reduction.measure(origin.candidate, draws=draws, seed=seed)
        likelihood = self.detection.map
        with jax.enable_x64(False):
            found = self.detection.model.draws(self.detection, candidate, draws, np.random.default_rng(seed))
        spectrum = found.spectra and MeasuredSpectrum(*found.spectra, likelihood.unit)
        return Measurement(found.fluxes, found.offsets_mas, likelihood, spectrum)

    def filter(self, data: Any) -> LikelihoodMap:
        """Return the map of other pixels in the frames' own unit, with every choice frozen."""
        field = self.detection.model.field
        if np.shape(data) != (shape := field.frames.data.shape):
            raise InputError(f"filter takes an array like frames.data, of shape {shape}, not {np.shape(data)}.")
        self.check_smooth("There is no filter for the frames")
        if not traced(data) and not np.isfinite(np.asarray(data)[field.frames.good]).all():
            raise InputError("filter needs a finite value wherever frames.good is true.")
        return self.detection.filter(data / field.unit - self.detection.extended_frames)

    def check_smooth(self, lack: str) -> None:
        """Refuse a use that rests on the derivative of a method for which that would mislead."""
        if not self.detection.model.smooth:
            raise InputError(
                f"{lack} of {self.job.method}, whose derivative is not its response to a planet. Use its map, "
                "rerun and inject, or a smooth method: flip, klip, loci, trap or paco."
            )

    def rerun(self, science: Frames, record: Record) -> Self:
        """Reduce other frames with the same settings and throughput, and diagnose that in ``record``."""
        field = self.detection.model.field
        with jax.enable_x64(False):
            frames = self.job.like(field, science, self.reference)
            return self._with(self.detection.afresh(frames, self.job.scouted(field, frames)), record)

    def inject(self, sources: Sequence[Source], record: Record) -> Self:
        detection, field = self.detection, self.detection.model.field
        if traced(sources):
            self.check_smooth("JAX cannot transform an injection into the frames")
            offsets_mas, fluxes = (jnp.array(part, "f4") for part in detection.map.as_seen(sources))
            with jax.enable_x64(False):
                likelihood = detection.filter.with_light(field.planets(offsets_mas, fluxes))
            return dataclasses.replace(self, detection=dataclasses.replace(detection, map=likelihood, candidates=[]))
        rows = source_rows(field.frames, sources)
        with jax.enable_x64(False):
            frames = detection.model.with_sources(rows)
            found = self.job.scouted(field, frames) if rows[:, 0].any() else KnownSources()
            if np.any(rows[:, 0] < 0):  # a source that was fitted may be gone
                return self._with(detection.afresh(frames, found), record)
            added = apart_from(found.rows, detection.start.rows, detection.map.fwhm_mas)
            return self._with(detection.rerun(frames, added), record)

    def _with(self, detection: Detection, record: Record) -> Self:
        nulls = self.nulls if detection.nulls else None
        if nulls is None:
            record.settings.pop("nulls", None)
            record.diagnostics.pop("null_tails", None)
        diagnose(detection, record)
        return dataclasses.replace(self, detection=detection, drift=None, nulls=nulls, origins={})

    def scatter(self) -> LimitMap:
        return residual_scatter(self.detection.map, self.detection.throughput)

    def limits(self, options: LimitOptions, subtract: Sequence[Any]) -> LimitMap:
        detection, faint, chance = self.detection, unfitted(subtract, self.detection), options.false_alarm_prob
        with jax.enable_x64(False):
            if len(faint):
                detection = detection.rerun(detection.model.with_sources(faint * [-1, 1, 1]))
            if (key := (chance, options.count, options.seed, faint.tobytes())) not in self._recoveries:
                self._recoveries[key] = detection.recovery(*key[:3]) if options.count else None
        return flux_limits(detection.map, detection.trials, options.completeness, chance, self._recoveries[key])

    def table(self) -> Table:
        candidates, columns = self.detection.candidates, dict[str, Any]()
        if self.origins:
            columns["found_by"] = [self.origins[candidate].label for candidate in candidates]
        if self.detection.scores is not None:
            columns["score"] = self.detection.scores
        elif self.nulls is not None:
            chances = np.transpose([self._null_chances(candidate) for candidate in candidates])
            columns |= dict(zip((f"null_false_alarm_prob{end}" for end in ("", "_low", "_high")), chances, strict=True))
        return self._table(columns)

    def _null_chances(self, candidate: Candidate) -> np.ndarray:
        """Judge a candidate by the null maps of the variant that found it, with no correction for tails."""
        origin = self.origins.get(candidate)
        own, trials = (origin.reduction.products.engine.of_frames, origin.trials) if origin else (self, 1.0)
        if own.nulls is None:
            return np.full(3, np.nan)
        dof = own.detection.model.at(own.detection.rescaling.ring_dof, candidate.offset_mas)
        chances = np.array(own.nulls.false_alarm_prob(float(significance(candidate.snr, dof))))
        return -np.expm1(trials * np.log1p(-chances.clip(max=1 - 1e-12)))

    def plotted(self) -> tuple[Frames, np.ndarray | None]:
        field = self.detection.model.field
        first = field.frames[0]
        plain = Frames(**{own.name: getattr(first, own.name) for own in dataclasses.fields(Frames)})
        light = np.broadcast_to(self.detection.extended_frames, field.frames.data.shape)[:1]
        return plain.replace(
            data=np.float32(field.unit * (first.data + light)), wavefront=None
        ), self.detection.residual_image

    def sections(self, result: "Reduction") -> list[page.Section]:
        curve, settings = result.stated_limits().map.curve(), result.record.settings
        blocks = [
            page.picture(
                result.plot(),
                "The first frame as taken; then, north up, any residual, the S/N and any score. Candidates are ringed.",
            ),
            page.table(
                result.table(),
                f"Flux is in {result.map.unit}. The false-alarm probability is that of noise anywhere in the field. "
                + result.map.position_errors(),
            ),
            page.picture(
                epoch_figures.calibration_figure(curve, result.map, self.detection.throughput),
                f"{curve.meaning} Then the share of a faint planet "
                "that survives the subtraction; and the factor by which the data rescaled the noise.",
            ),
            page.facts(result.record.summary()["diagnostics"]),
        ]
        if result.extended is not None:
            blocks.insert(-1, page.picture(result.extended.plot(), result.extended.headline()))
        if result.drift is not None:
            caption = "The wavefront's change since the references, on the pupil, and its standard deviation."
            blocks.insert(-1, page.picture(wavefront_figures.drift_figure(result.drift), caption))
        if result.nulls is not None:
            blocks.insert(-1, page.picture(result.nulls.plot(), result.nulls.headline()))
        if not result.map.throughput_corrected:
            caution = "Fluxes and limits leave out what the earlier subtraction took from a planet."
            blocks.insert(0, page.caution(caution))
        return [page.Section(f"Reduction with {settings['method']}", blocks)]
