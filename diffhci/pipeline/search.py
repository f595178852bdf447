"""``search``: planets along orbits, through the maps of several epochs."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from astropy.table import Table
from matplotlib.figure import Figure

from diffhci.core.errors import InputError
from diffhci.core.flux_groups import describe_flux_groups, flux_groups
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.inference.priors import ELEMENTS
from diffhci.io.exposure import expand
from diffhci.io.folder import PathLike, check_destination
from diffhci.io.maps import as_maps
from diffhci.io.tables import result_table, write_table
from diffhci.orbits.orbit import REFERENCE_MJD
from diffhci.pipeline.inputs import check_count, check_independent, mean_and_sigma, value_range
from diffhci.pipeline.reduction import DETECTED_BELOW
from diffhci.pipeline.result import AbstractResult, Record
from diffhci.report import orbit_figures, page
from diffhci.stacking.space import visible_space
from diffhci.stacking.tracks import Searcher, Track, false_alarm_prob

_MIN_NULLS = 10


@dataclasses.dataclass(frozen=True, repr=False)
class Search(AbstractResult):
    """Tracks, best first, and the best scores of the null searches."""

    maps: list[LikelihoodMap]
    tracks: list[Track]
    null_scores: np.ndarray
    record: Record

    def false_alarm_probs(self) -> np.ndarray:
        """For the whole search; NaN if no nulls were run."""
        scores = np.array([track.score for track in self.tracks])
        return false_alarm_prob(scores, self.null_scores) if len(self.null_scores) else scores * np.nan

    def table(self) -> Table:
        units = {(m.band, m.unit) for m in self.maps}
        columns: dict[str, Any] = {name: [getattr(t.orbit, name) for t in self.tracks] for name in ELEMENTS}
        columns["flux"] = [track.mean_flux() if len(units) == 1 else np.nan for track in self.tracks]
        columns["score"] = [track.score for track in self.tracks]
        columns["false_alarm_prob"] = self.false_alarm_probs()
        columns["flags"] = [",".join(track.flags()) or "none" for track in self.tracks]
        columns["snr_by_epoch"] = np.array([track.snr for track in self.tracks])
        columns["flux_by_epoch"] = np.array([track.snr * track.sigma for track in self.tracks])
        return result_table(
            columns,
            tau_reference_mjd=REFERENCE_MJD,
            epochs_mjd=[m.date() for m in self.maps],
            flux_units=[m.unit for m in self.maps],
        )

    def headline(self) -> str:
        best, chance = self.tracks[0], self.false_alarm_probs()[0]
        if np.isnan(chance):
            return f"The best track scores {best.score:.1f}. No null searches were run, so it may be noise."
        verdict = "A track is detected" if chance < DETECTED_BELOW else "No track is detected"
        caveat = f" It rests on {best.flags()[0].replace('_', ' ')}." if best.flags() else ""
        return (
            f"{verdict}. The best scores {best.score:.1f}, where searches of noise reach "
            f"{np.median(self.null_scores):.1f}: false-alarm probability {chance:.2g}.{caveat}"
        )

    def plot(self) -> Figure:
        """The maps stacked along the best track, and its score against those of the nulls."""
        return orbit_figures.search_figure(self.maps, self.tracks[0], self.null_scores)

    def sections(self) -> list[page.Section]:
        rows, settings = self.table(), self.record.settings
        rows.remove_columns(["snr_by_epoch", "flux_by_epoch"])
        blocks = [
            page.paragraph(f"{settings['n_orbits']:,} trial orbits were scored with {settings['flux_model']}."),
            page.picture(
                self.plot(),
                "The best track: all epochs stacked along it, its S/N in each, and its score against noise.",
            ),
            page.picture(
                orbit_figures.stamps_figure(self.maps, self.tracks[0]), "Each epoch's S/N round the best track."
            ),
            page.table(
                rows, "Each track was found with the better ones subtracted. Its elements are one of many that fit."
            ),
        ]
        return [page.Section("Orbit search", blocks)]

    def write_files(self, folder: Path) -> None:
        write_table(self.table(), folder / "tracks.ecsv")


def search(
    maps: Any,
    *,
    mass_msun: Any,
    parallax_mas: Any,
    sma_au: Any,
    score: str = "auto",
    nulls: int = 100,
    n_orbits: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Search:
    """Look for planets along Keplerian tracks, including those too faint for any one epoch.

    Args:
        maps: Likelihood maps of two or more epochs, or their paths.
        mass_msun: The total mass: a value, or a value and its standard deviation. So is ``parallax_mas``.
        sma_au: The lowest and highest semi-major axis.
        score: ``common-flux``, ``free-flux``, or ``auto``, which shares a flux where the units allow it.
        nulls: How many searches of turned maps give the false-alarm probability; 0 skips it.
        n_orbits: The number of trial orbits. By default it follows from the PSF, the dates and the range.
        out: A folder in which to save the result.
    """
    check_destination(out, overwrite=overwrite)
    check_count(0, seed=seed, nulls=nulls)
    check_count(1, n_orbits=n_orbits)
    if 0 < nulls < _MIN_NULLS:
        raise InputError(
            f"{nulls} null searches are too few for a false-alarm probability. Use 0, or {_MIN_NULLS} or more."
        )
    star = mean_and_sigma(mass_msun, "mass_msun"), mean_and_sigma(parallax_mas, "parallax_mas")
    record, sources = Record("search", seed), expand(maps)
    record.add_inputs(sources)
    maps = as_maps(sources)
    if len(maps) < 2:
        raise InputError("An orbit search needs maps of two or more epochs. For one, see its candidates.ecsv.")
    check_independent(maps)
    groups = flux_groups(maps, score)
    space = visible_space(maps, value_range(sma_au, "sma_au"), *star)
    with jax.enable_x64(True):
        with record.timed("search"):
            searcher = Searcher(maps, groups, space, seed, n_orbits)
            tracks, empty = searcher.tracks()
        with record.timed("nulls"):
            null_scores = searcher.null_scores(empty, nulls)
    record.settings = {"mass_msun": star[0], "parallax_mas": star[1], "sma_au": space.sma_range_au, "nulls": nulls}
    record.settings |= {"flux_model": describe_flux_groups(groups), "n_orbits": searcher.n_orbits}
    record.diagnostics = {"orbits_needed": round(searcher.orbits_needed), "null_scores": null_scores.round(3)}
    if searcher.orbits_needed > 2 * searcher.n_orbits:
        record.warn(
            f"This range needs about {searcher.orbits_needed:.0e} trial orbits and got {searcher.n_orbits:.0e}, "
            "so a faint planet may be missed. Narrow --sma-au, or raise --n-orbits."
        )
    result = Search(maps, tracks, null_scores, record)
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result
