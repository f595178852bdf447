"""The result of ``search``, in words, tables, figures and files."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from astropy.table import Table
from matplotlib.figure import Figure

from diffhci.core.checks import check_count, check_positive, numbers
from diffhci.core.errors import InputError
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.progress import track as progress
from diffhci.core.quantities import plain
from diffhci.core.sky import SkyGrid
from diffhci.detection.candidates import Candidate
from diffhci.inference.priors import ELEMENTS
from diffhci.io.store.maps import write_stacked
from diffhci.io.store.objects import write_objects
from diffhci.io.tables.files import result_table, write_table
from diffhci.orbits.orbit import REFERENCE_MJD
from diffhci.pipeline.epoch.map_detection import describe_peak
from diffhci.pipeline.result import AbstractResult, Record, kept
from diffhci.report import orbit_figures, page
from diffhci.stacking.completeness import injections
from diffhci.stacking.differential import PROTECTED_FWHM, differential_maps
from diffhci.stacking.findings import Findings, false_alarm
from diffhci.stacking.scoring.score import single_track_tail
from diffhci.stacking.searcher import Searcher
from diffhci.stacking.tracks import Photometry, Track, measure
from diffhci.stats.false_alarm import DETECTED_BELOW

SEARCH_STATE = "search.diffhci"

_LABELS = {"epoch_mjd": float, "band": str, "flux_unit": str, "map": str}  # the last columns of a candidate
_NAMED = 3  # the candidates in a headline
_NO_MAPS = "A loaded search does not hold the maps, which this needs. Run search again."
_CAVEATS = {
    "one_epoch": "It rests on one epoch.",
    "two_epochs": "It rests on two epochs.",
    "stationary": "A source fixed on the sky fits as well.",
    "background": "A background star fits as well.",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Differential:
    """A result of orbital differential imaging: the maps less their other epochs, and a track's photometry."""

    maps: list[LikelihoodMap]
    photometry: Photometry

    def __repr__(self) -> str:
        return f"<Differential: S/N {self.snr:.1f} in {np.isfinite(self.photometry.snr).sum()} maps>"

    @property
    def snr(self) -> float:
        """The S/N of the stack: close to the track's score for a planet that moves, and to zero for fixed light."""
        return float(np.nansum(self.photometry.weights() * self.photometry.snr))

    def plot(self) -> Figure:
        """Plot each subtracted map's S/N round the track."""
        return orbit_figures.stamps_figure(self.maps, self.photometry)


@dataclasses.dataclass(frozen=True, repr=False)
class Search(AbstractResult):
    """The tracks that ``search`` found.

    Attributes:
        tracks: The tracks, best first. ``fit`` takes one as its ``start``.
        null_scores: The best score of each search of noise.
        maps: The likelihood maps, as they were scored. A loaded result has none.
        record: The settings, diagnostics and warnings.
        injected: A table from :meth:`completeness`, if ``injections`` were asked for.
    """

    tracks: list[Track]
    null_scores: np.ndarray
    maps: list[LikelihoodMap]
    record: Record
    injected: Table | None = None
    findings: Findings | None = None
    searcher: Searcher | None = None

    def false_alarm_probs(self) -> np.ndarray:
        """Return each track's false-alarm probability, or NaN if no null searches were run.

        It is the chance that a whole search finds such a track where nothing orbits, spikes or not.
        """
        return np.array([false_alarm(track, self.null_scores).prob for track in self.tracks])

    def epoch_candidates(self) -> Table:
        """Return the sources that single epochs show and no detected track explains.

        Returns:
            A row for each, the most significant first, as in ``epoch_candidates.ecsv``.
        """
        kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Candidate)} | _LABELS
        rows = self._candidate_rows()
        return result_table({name: np.array([row[name] for row in rows], kind) for name, kind in kinds.items()})

    def differential(self, track: int = 0) -> Differential:
        """Subtract from each map the other epochs of its band, by orbital differential imaging.

        Args:
            track: The index of the track that is kept out of the references.

        Returns:
            The subtracted maps, and the track's photometry in them.
        """
        if not self.maps:
            raise InputError(_NO_MAPS)
        if not (isinstance(track, int | np.integer) and 0 <= track < len(self.tracks)):
            raise InputError(f"track is {track!r}, but the tracks are numbered from 0 to {len(self.tracks) - 1}.")
        chosen = self.tracks[track]
        maps = differential_maps(self.maps, chosen)
        photometry = measure(maps, chosen.groups, chosen.offsets_mas, chosen.brightness)
        if np.isnan(photometry.snr).all():
            raise InputError(
                f"This track never moves {PROTECTED_FWHM} FWHM between two epochs of one band that see it, "
                "so no epoch can be another's reference."
            )
        return Differential(maps, photometry)

    def completeness(
        self, count: int = 100, *, snr: Any = (4, 12), flux: Any = None, false_alarm_prob: float = DETECTED_BELOW
    ) -> Table:
        """Measure the completeness by adding planets on random orbits to the maps, and searching for each.

        Args:
            count: The number of planets, which are added one at a time.
            snr: Their total S/N: one value, or a lowest and a highest between which they spread evenly.
            flux: Their flux in the maps' unit, in the same form. If given, it takes the place of ``snr``.
            false_alarm_prob: The false-alarm probability under which a track is a detection.

        Returns:
            A row for each planet, with its elements, flux, S/N and best score. It is ``found`` if the best track is its
            own and is a detection.
        """
        if self.searcher is None or self.findings is None:
            raise InputError(_NO_MAPS)
        check_count(1, count=count)
        check_positive(false_alarm_prob=false_alarm_prob)
        name, sizes = ("snr", snr) if flux is None else ("flux", plain(flux, "flux", self.maps[0].unit))
        ends = numbers(sizes, name, [1, 2], "a value, or a lowest and a highest")
        check_positive(**{name: min(ends)})
        if not len(self.null_scores):
            raise InputError("Completeness needs a threshold from null searches, and this search ran none.")
        if flux is not None and not self._has_one_flux():
            raise InputError("These maps do not share one band and unit, so planets can be sized only by snr.")
        sizes = np.linspace(ends[0], ends[-1], count)
        with jax.enable_x64(True):
            found = injections(self.searcher, self.findings.empty, sizes, as_snr=flux is None, seed=self.record.seed)
            planets = list(progress(found, "Injecting planets", count))
        columns: dict[str, Any] = {name: [getattr(planet.orbit, name) for planet in planets] for name in ELEMENTS}
        columns["flux"] = [planet.flux if self._has_one_flux() else np.nan for planet in planets]
        columns |= {"snr": [planet.snr for planet in planets], "score": [planet.best.score for planet in planets]}
        columns["found"] = [
            p.matched and false_alarm(p.best, self.null_scores).prob < false_alarm_prob for p in planets
        ]
        return result_table(columns, tau_reference_mjd=REFERENCE_MJD, false_alarm_prob=false_alarm_prob)

    @kept
    def table(self) -> Table:
        """Return a row for each track, best first, as in ``tracks.ecsv``."""
        assert self.searcher is not None
        tracks, score = self.tracks, self.searcher.score
        chances = np.array([false_alarm(track, self.null_scores) for track in tracks])
        columns: dict[str, Any] = {name: [getattr(t.orbit, name) for t in tracks] for name in ELEMENTS}
        columns["flux"] = [track.mean_flux() if self._has_one_flux() else np.nan for track in tracks]
        columns["score"] = [track.score for track in tracks]
        columns["false_alarm_prob"] = chances[:, 0]
        columns["flags"] = [",".join(track.flags()) or "none" for track in tracks]
        columns["false_alarm_low"], columns["false_alarm_high"] = chances[:, 1], chances[:, 2]
        columns["single_track_prob"] = [
            np.nan if score.is_hierarchical else single_track_tail(t.score, max(score.groups) + 1) for t in tracks
        ]
        for name in ("stationary", "background"):
            columns[f"{name}_score"] = [t.rivals[name].score if name in t.rivals else np.nan for t in tracks]
        columns["snr_by_epoch"] = np.array([track.snr for track in tracks])
        columns["flux_by_epoch"] = np.array([track.snr * track.sigma for track in tracks])
        columns["share_by_epoch"] = np.array([track.shares for track in tracks])
        return result_table(
            columns,
            tau_reference_mjd=REFERENCE_MJD,
            epochs_mjd=[m.date() for m in self.maps],
            bands=[m.band for m in self.maps],
            flux_units=[m.unit for m in self.maps],
        )

    def headline(self) -> str:
        best, chances = self.tracks[0], self.false_alarm_probs()
        others = " Extended light was found and subtracted." if self.tracks[-1].extended else ""
        others += _candidate_sentence(self._candidate_rows())
        if best.extended:
            return f"No track is detected.{others}"
        caveats = "".join(f" {_CAVEATS[flag]}" for flag in best.flags()) + others
        if np.isnan(chances[0]):
            return f"The best track scores {best.score:.1f}. No null searches were run, so it may be noise.{caveats}"
        count = int(np.sum(chances < DETECTED_BELOW))
        verdict = {0: "No track is detected", 1: "A track is detected"}.get(count, f"{count} tracks are detected")
        if count == 1 and best.flags():
            verdict = "A source is detected, which may not be a planet"
        return (
            f"{verdict}. The best scores {best.score:.1f}, where searches of noise reach "
            f"{np.median(self.null_scores):.1f}: false-alarm probability {chances[0]:.2g}.{caveats}"
        )

    def plot(self) -> Figure:
        """Plot the maps stacked along the best track, and its score against those of the null searches."""
        return orbit_figures.search_figure(*self._plotted(), self.tracks[0], self.null_scores)

    @kept
    def _plotted(self) -> tuple[np.ndarray, SkyGrid, list[float]]:
        return *self.tracks[0].stacked(self.maps), [m.date() for m in self.maps]

    def _sections(self) -> list[page.Section]:
        rows, settings = self.table(), self.record.settings
        rows.remove_columns([name for name in rows.colnames if name.endswith(("_by_epoch", "_track_prob"))])
        blocks = [
            page.paragraph(f"{settings['n_orbits']:,} trial orbits were scored with {settings['flux_model']}."),
            page.picture(
                self.plot(),
                "The best track: all epochs stacked along it, its S/N in each, and its score against noise.",
            ),
            page.picture(
                orbit_figures.stamps_figure(self.maps, self.tracks[0]),
                "Each epoch's S/N round the best track, and its share of the squared score.",
            ),
            page.table(rows, "Distinct tracks. The elements of each are one of many sets that fit."),
        ]
        if self._candidate_rows():
            caption = "Candidates of single epochs: spikes, or sources that the other epochs do not confirm."
            blocks.append(page.table(self.epoch_candidates(), caption))
        if self.injected is not None:
            figure = orbit_figures.completeness_figure(np.array(self.injected["snr"]), np.array(self.injected["found"]))
            blocks.append(page.picture(figure, "Planets on random orbits, found at a 1% false-alarm probability."))
        return [page.Section("Orbit search", blocks)]

    def _write_files(self, folder: Path) -> None:
        write_table(self.table(), folder / "tracks.ecsv")
        write_table(self.epoch_candidates(), folder / "epoch_candidates.ecsv")
        images, grids = zip(*(track.stacked(self.maps) for track in self.tracks), strict=True)
        write_stacked(np.array(images), grids[0], folder / "stacked.fits")
        state = {"tracks": self.tracks, "null_scores": self.null_scores, "plotted": self._plotted()}
        write_objects(state | {"record": self.record.summary()}, folder / SEARCH_STATE)
        if self.injected is not None:
            write_table(self.injected, folder / "completeness.ecsv")

    def _candidate_rows(self) -> list[dict[str, Any]]:
        return self.record.diagnostics.get("epoch_candidates", [])

    def _has_one_flux(self) -> bool:
        return len({(m.band, m.unit) for m in self.maps}) == 1


def candidate_rows(findings: Findings, maps: Sequence[LikelihoodMap]) -> list[dict[str, Any]]:
    """Return each lone source as a candidate of the channel that shows it best, the most significant first."""
    rows = []
    for source, chance in sorted(findings.lone_sources, key=lambda lone: lone.false_alarm_prob):
        k = int(np.nanargmax(source.snr))
        own = dataclasses.replace(maps[k], sigma=maps[k].sigma * findings.scales[k])
        flux, snr = source.snr[k] * source.sigma[k], source.snr[k] / findings.scales[k]
        labels = dict(zip(_LABELS, (own.date(), own.band, own.unit, own.name), strict=True))
        rows.append(vars(describe_peak(own, source.offsets_mas[k], flux, snr, chance)) | labels)
    return rows


def _candidate_sentence(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a headline's sentence on the candidates, with a leading space; nothing if there are none."""
    if not rows:
        return ""
    places = [
        f"S/N {row['snr']:.1f} at {row['sep_mas']:.0f} mas, PA {row['pa_deg']:.0f}, on MJD {row['epoch_mjd']:.1f}"
        for row in rows[:_NAMED]
    ]
    places += ["and more"] * (len(rows) > _NAMED)
    subject = "One epoch has a candidate" if len(rows) == 1 else "Single epochs have candidates"
    return f" {subject} that no detected track explains: {'; '.join(places)}."
