"""The result of ``reduce``."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from astropy.io import fits
from astropy.table import Table
from matplotlib.figure import Figure

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.limits import LimitMap
from diffhci.detection.candidates import Candidate
from diffhci.detection.detect import Detection
from diffhci.detection.false_alarm import DETECTED_BELOW
from diffhci.detection.limits import flux_limits
from diffhci.detection.marginalised import Marginalised
from diffhci.detection.source_posterior import source_draws
from diffhci.flip.drift import Drift
from diffhci.inference.patches import ReducedPixels
from diffhci.io.drift import write_drift
from diffhci.io.fits_file import is_fits
from diffhci.io.folder import PathLike, staged_file
from diffhci.io.limits import contrast_table, write_limit_map
from diffhci.io.maps import sky_header, write_map
from diffhci.io.tables import result_table, write_table
from diffhci.pipeline.inputs import check_count
from diffhci.pipeline.measurement import Measurement
from diffhci.pipeline.result import AbstractResult, Record
from diffhci.report import epoch_figures, page, wavefront_figures


@dataclasses.dataclass(frozen=True)
class Limits:
    """Detection limits at every position. ``map`` is a term for ``fit``."""

    map: LimitMap

    def table(self) -> Table:
        """The contrast curve: the median limit at each separation."""
        return contrast_table(self.map.curve())

    def plot(self) -> Figure:
        return epoch_figures.contrast_figure(self.map.curve())

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """The map to a FITS file, or the curve to any other as ECSV."""
        with staged_file(path, overwrite=overwrite) as file:
            if is_fits(path):
                write_limit_map(self.map, file)
            else:
                write_table(self.table(), file)


@dataclasses.dataclass(frozen=True, repr=False)
class Reduction(AbstractResult):
    """``drift`` is the wavefront's change since the references, for the method that fits it: ``flip``."""

    frames: Frames
    detection: Detection
    record: Record
    drift: Drift | None = None

    @property
    def map(self) -> LikelihoodMap:
        return self.detection.map

    @property
    def candidates(self) -> list[Candidate]:
        """Best first. The best peak is always listed, however likely it is to be noise."""
        return self.detection.candidates

    def measure(self, candidate: Candidate, *, draws: int = 4000, seed: int = 0) -> Measurement:
        """The posterior of a candidate's position and flux, with the wavefront and the star's position marginalised."""
        self._check_flip("measure", "use the candidate's own errors")
        if candidate not in self.candidates:
            raise InputError(f"measure takes one of this result's candidates, not {candidate!r}.")
        check_count(2, draws=draws)
        with jax.enable_x64(False):
            values = source_draws(self.detection, candidate, draws, np.random.default_rng(seed))
        return Measurement(values[:, 0], values[:, 1:], self.map)

    def pixels(self) -> ReducedPixels:
        """This epoch for a fit to its pixels, which suits bright or overlapping planets better than its map."""
        self._check_flip("A fit to the pixels", "fit the map")
        return ReducedPixels(self.map, self.detection)

    def _check_flip(self, use: str, otherwise: str) -> None:
        if not isinstance(self.detection.tuned, Marginalised):
            raise InputError(f"{use} needs the method flip. With other methods, {otherwise}.")

    def limits(self, *, completeness: float = 0.5, false_alarm_prob: float | None = None) -> Limits:
        """The flux found with probability ``completeness``; bright sources do not count as noise.

        ``false_alarm_prob`` is for the whole field. The default is the usual 5 sigma at each position.
        """
        return Limits(flux_limits(self.map, self.detection.trials, completeness, false_alarm_prob))

    def candidate_table(self) -> Table:
        columns = {f.name: [getattr(c, f.name) for c in self.candidates] for f in dataclasses.fields(Candidate)}
        if self.map.star_flux is not None:
            columns["contrast"] = [candidate.flux / self.map.star_flux for candidate in self.candidates]
        count = len(self.candidates)
        columns |= {"epoch_mjd": [self.map.epoch_mjd] * count, "band": [self.map.band] * count}
        return result_table(columns, flux_unit=self.map.unit, throughput_corrected=self.map.throughput_corrected)

    def headline(self) -> str:
        best = self.candidates[0]
        count = sum(candidate.false_alarm_prob < DETECTED_BELOW for candidate in self.candidates)
        verdict = {0: "No detection", 1: "One detection"}.get(count, f"{count} detections")
        return (
            f"{verdict}. The best peak is at {best.sep_mas:.0f} mas, PA {best.pa_deg:.1f}: flux {best.flux:.3g} "
            f"+/- {best.flux_err:.2g} {self.map.unit}, S/N {best.snr:.1f}, "
            f"false-alarm probability {best.false_alarm_prob:.2g}."
        )

    def plot(self) -> Figure:
        """A frame, the residual and the S/N map."""
        marks = np.array([c.offset_mas for c in self.candidates])
        return epoch_figures.images_figure(self.frames, self.detection.residual_image, self.map, marks)

    def sections(self) -> list[page.Section]:
        curve, settings = self.limits().map.curve(), self.record.settings
        blocks = [
            page.picture(
                self.plot(),
                "The first frame as taken; then, north up, the residual and the S/N. Candidates are ringed.",
            ),
            page.table(
                self.candidate_table(),
                f"Flux is in {self.map.unit}. The false-alarm probability is that of noise anywhere in the field.",
            ),
            page.picture(
                epoch_figures.calibration_figure(curve, self.map, self.detection.throughput),
                "The 5-sigma limit at 50% completeness, with small-sample statistics; the share of a faint planet "
                "that survives the subtraction; and the factor by which the data rescaled the noise.",
            ),
            page.facts(self.record.summary()["diagnostics"]),
        ]
        if self.drift is not None:
            caption = "The wavefront's change since the references, on the pupil, and its standard deviation."
            blocks.insert(-1, page.picture(wavefront_figures.drift_figure(self.drift), caption))
        if not self.map.throughput_corrected:
            blocks.insert(
                0, page.caution("Fluxes and limits leave out what the earlier subtraction took from a planet.")
            )
        return [page.Section(f"Reduction with {settings['method']}", blocks)]

    def write_files(self, folder: Path) -> None:
        limits = self.limits()
        write_map(self.map, folder / "likelihood.fits")
        write_table(self.candidate_table(), folder / "candidates.ecsv")
        write_table(limits.table(), folder / "contrast.ecsv")
        write_limit_map(limits.map, folder / "limits.fits")
        if self.drift is not None:
            write_drift(self.drift, folder / "drift.fits")
        header = sky_header(self.map)
        header["BUNIT"] = "MJy/sr" if self.frames.instrument else ""
        fits.writeto(folder / "residual.fits", self.detection.residual_image.astype(np.float32), header)
