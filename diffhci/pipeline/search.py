"""``search``: planets along orbits, through the maps of several epochs."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from diffhci.core.checks import check_count, check_positive, numbers
from diffhci.core.errors import InputError, check_known
from diffhci.core.keywords import takes
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.quantities import plain_units
from diffhci.io.frames.arrays import read_template
from diffhci.io.orbits.draws import read_draws
from diffhci.io.paths import expand
from diffhci.io.store.checkpoint import checkpoint_path, open_checkpoint
from diffhci.io.store.folder import check_destination
from diffhci.io.store.maps import as_maps, read_channels
from diffhci.orbits.phase import lambert
from diffhci.pipeline.epoch.reduce_fringes import with_fringes_reduced
from diffhci.pipeline.inputs import check_independent, mean_and_sigma, value_range
from diffhci.pipeline.orbit.background_star import background_drift_mas
from diffhci.pipeline.orbit.keywords import SearchKeywords
from diffhci.pipeline.orbit.search_plan import plan_search
from diffhci.pipeline.orbit.search_result import Search, candidate_rows
from diffhci.pipeline.result import Record
from diffhci.stacking.banks.declared import narrowed
from diffhci.stacking.banks.space import visible_space
from diffhci.stacking.channels import template_maps
from diffhci.stacking.epochs import epoch_dates
from diffhci.stacking.findings import find_tracks
from diffhci.stacking.scoring.score import FLUX_SCATTER, SCORES, TrackScore

_RECORDED = ("template", "flux_scatter", "loss", "grid", "north_deg", "radec_deg", "proper_motion_mas_yr")
_MIN_NULLS = 10  # fewer could not fix the fit of their tail
_LOSSES = (0.02, 0.6)  # a lower loss makes the bank too large, and with a higher one it misses planets


@plain_units
@takes(SearchKeywords)
def search(given: SearchKeywords) -> Search:
    """Look for planets along Keplerian tracks, including those too faint for any one epoch.

    Returns:
        The distinct tracks, best first, each with its false-alarm probability; and the sources that only one
        epoch shows.
    """
    check_destination(given.out, overwrite=given.overwrite)
    score = "auto" if given.score is None else given.score
    _check_counts(given.seed, given.nulls, given.injections)
    if isinstance(n_orbits := given.n_orbits, float) and n_orbits.is_integer():
        n_orbits = int(n_orbits)
    _check_bank(given.loss, n_orbits, given.grid)
    _check_score(score, given.template, given.flux_scatter, given.phase_function)
    star = mean_and_sigma(given.mass_msun, "mass_msun"), mean_and_sigma(given.parallax_mas, "parallax_mas")
    record, sources = Record("search", given.seed), expand(given.maps)
    record.add_inputs([*sources, given.prior, given.template])
    maps = _maps_to_score(sources, given.north_deg, given.template, record)
    scoring = TrackScore.named(score, maps, given.flux_scatter or FLUX_SCATTER)
    phases = (given.phase_function or lambert) if score == "reflected" else None
    if phases and not scoring.linear:
        raise InputError("A phase curve needs two or more epochs with one band and one unit.")
    space = visible_space(maps, value_range(given.sma_au, "sma_au"), *star, phases)
    draws = {} if given.prior is None else read_draws(given.prior)
    _check_mass(draws.get("mtot_msun"), *star[0])
    space = narrowed(space, draws)
    drifts_mas = {"stationary": np.zeros((len(space.days), 2))}
    if given.radec_deg is not None or given.proper_motion_mas_yr is not None:
        dates = epoch_dates(maps)[0]
        drifts_mas["background"] = background_drift_mas(dates, star[1][0], given.radec_deg, given.proper_motion_mas_yr)
    checkpoint = checkpoint_path(given.checkpoint, given.out)
    resumed = None if checkpoint is None else open_checkpoint(checkpoint)

    record.settings = {"mass_msun": star[0], "parallax_mas": star[1], "sma_au": space.sma_range_au}
    record.settings |= {"nulls": given.nulls, "score": score, "flux_model": scoring.describe()}
    stated = {name: getattr(given, name) for name in _RECORDED} | {"prior": list(draws) or None}
    record.settings |= {name: value for name, value in stated.items() if value is not None}
    with jax.enable_x64(True):
        with record.timed("bank"):
            bank: dict[str, Any] = {"loss": given.loss, "n_orbits": n_orbits, "grid": given.grid, "checkpoint": resumed}
            searcher = plan_search(maps, scoring, space, record, searches=1 + given.nulls + given.injections, **bank)
        with record.timed("search"):
            findings = find_tracks(searcher, maps, drifts_mas, given.nulls, given.seed)
    record.diagnostics |= {"null_scores": findings.null_scores.round(3), "noise_tails": vars(findings.tails)}
    record.diagnostics["correlation_between_epochs"] = round(findings.persistence, 3)
    record.diagnostics["epoch_candidates"] = candidate_rows(findings, maps)
    for m, scale in zip(maps, findings.scales, strict=True):
        if scale != 1:
            record.warn(f"The S/N of {m.name} {m.band} has a scatter of {scale:.2f}, not 1. Scores allow for that.")
    result = Search(findings.tracks, findings.null_scores, maps, record, findings=findings, searcher=searcher)
    if given.injections:
        with record.timed("injections"):
            result = dataclasses.replace(result, injected=result.completeness(given.injections))
    if given.out is not None:
        result.save(given.out, overwrite=given.overwrite)
    if checkpoint is not None:
        checkpoint.unlink(missing_ok=True)
    return result


def _check_counts(seed: int, nulls: int, injections: int) -> None:
    check_count(0, seed=seed, nulls=str(nulls) if nulls is None else nulls, injections=injections)
    if 0 < nulls < _MIN_NULLS:
        raise InputError(
            f"{nulls} null searches are too few for a false-alarm probability. Use 0, or {_MIN_NULLS} or more."
        )
    if injections and not nulls:
        raise InputError("Injections need a threshold from null searches, so nulls cannot be 0.")


def _check_bank(loss: float | None, n_orbits: float | None, grid: Any) -> None:
    check_count(1, n_orbits=n_orbits)
    check_positive(loss=loss)
    if sum(value is not None for value in (loss, n_orbits, grid)) > 1:
        raise InputError("Each of loss, n_orbits and grid sets the bank by itself. Give one.")
    if loss is not None and not _LOSSES[0] <= loss <= _LOSSES[1]:
        raise InputError(f"loss is {loss:g}, but must be a fraction of the S/N, from {_LOSSES[0]} to {_LOSSES[1]}.")


def _check_score(score: str, template: Any, flux_scatter: float | None, phase_function: Any) -> None:
    check_known("score", [score], SCORES)
    check_positive(flux_scatter=flux_scatter)
    if score == "spectral" and template is None:
        raise InputError("The spectral score needs a template: the planet's relative flux in each band or channel.")
    if flux_scatter is not None and score != "hierarchical":
        raise InputError(f"flux_scatter belongs to the hierarchical score, but the score is {score}.")
    if phase_function is not None and score != "reflected":
        raise InputError(f"phase_function belongs to the reflected score, but the score is {score}.")
    try:
        jax.eval_shape(phase_function or lambert, np.ones(2))
    except TypeError as error:
        raise InputError("phase_function must be a function of the phase angle, written with jax.numpy.") from error


def _check_mass(draws: np.ndarray | None, mean: float, sigma: float) -> None:
    if draws is not None and abs(draws.mean() - mean) > 3 * np.hypot(sigma, draws.std()) + 0.03 * mean:
        raise InputError(f"The prior's draws have a total mass of {draws.mean():.3g}, but mass_msun is {mean:g}.")


def _maps_to_score(sources: Sequence[Any], north_deg: Any, template: Any, record: Record) -> list[LikelihoodMap]:
    """Return every channel of every source, north up; or, with a template, one map for each date."""
    count = len(sources)
    angles = [0.0] * count if north_deg is None else numbers(north_deg, "north_deg", [count], f"{count} angles")
    maps = [
        channel.turned(angle) if angle else channel
        for given, angle in zip(sources, angles, strict=True)
        for source in with_fringes_reduced(given, record)
        for channel in (read_channels(source) if isinstance(source, Path) else as_maps([source]))
    ]
    check_independent(maps)
    bands, maps = list(dict.fromkeys(m.band for m in maps)), [m for m in maps if m.seen.any()]
    if template is not None:
        maps = template_maps(maps, _by_band(template, bands))
    if len(epoch_dates(maps)[0]) < 2:
        found = f", but all {len(maps)} have one date" if len(maps) > 1 else ""
        raise InputError(f"An orbit search needs maps of two or more epochs{found}. For one, see its candidates.ecsv.")
    return maps


def _by_band(template: Any, bands: list[str]) -> dict[str, float]:
    if isinstance(template, Mapping):
        for band in bands:
            if band not in template:
                raise InputError(f"The template has no flux for the band {band!r}.")
        template = [template[band] for band in bands]
    values = read_template(template)
    if len(values) != len(bands):
        raise InputError(f"The template has {len(values)} values, but the maps have {len(bands)} bands: {bands}.")
    return dict(zip(bands, values.tolist(), strict=True))
