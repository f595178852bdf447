"""``fit``: the joint posterior of a system's orbits, fluxes and masses."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from diffhci.core.checks import check_positive
from diffhci.core.errors import InputError
from diffhci.core.keywords import takes
from diffhci.core.limits import AbstractLimits
from diffhci.core.quantities import plain, plain_units_but_fluxes
from diffhci.inference.astrometry import Astrometry
from diffhci.inference.hipparcos_gaia import Abscissae, ProperMotions
from diffhci.inference.images import Images
from diffhci.inference.model import SystemModel
from diffhci.inference.outliers import USUAL_OUTLIER_PROB
from diffhci.inference.patches import Patches
from diffhci.inference.reduced_pixels import ReducedPixels
from diffhci.inference.smc.evidence import Evidence
from diffhci.inference.velocities import Velocities
from diffhci.io.orbits.hipparcos_gaia import read_hgca, read_hipparcos
from diffhci.io.orbits.measurements import read_measurements
from diffhci.io.paths import expand
from diffhci.io.store.checkpoint import checkpoint_path
from diffhci.io.store.folder import check_destination
from diffhci.io.store.maps import as_maps
from diffhci.pipeline.epoch.reduce_fringes import with_fringes_reduced
from diffhci.pipeline.masses.scale import as_photometric
from diffhci.pipeline.orbit import priors as fit_priors
from diffhci.pipeline.orbit.diagnostics import check_bounds, check_fit
from diffhci.pipeline.orbit.flux_models import FluxChoice
from diffhci.pipeline.orbit.forecast import as_limits
from diffhci.pipeline.orbit.keywords import FitKeywords, TableKeywords
from diffhci.pipeline.orbit.observed import Observed
from diffhci.pipeline.orbit.posterior import Posterior
from diffhci.pipeline.orbit.starting import starting_tracks
from diffhci.pipeline.result import QuietRecord, Record, log
from diffhci.pipeline.sample import Sampling
from diffhci.stacking.tracks import Track

_SLOW_DATA = 5000
_REFIT_DRAWS = 500  # per chain; enough to say which rows are outliers


@plain_units_but_fluxes
@takes(FitKeywords)
def fit(given: FitKeywords) -> Posterior:
    """Sample the orbits, fluxes and masses of a star's planets, given all that is known of them.

    Any prior is a NumPyro distribution, a value that fixes the variable, or a mean and a standard deviation.

    Returns:
        The draws and the evidence, with summaries, predictions and figures. If no orbit explains the data, its
        ``failed`` is true and its headline says why.
    """
    check_destination(given.out, overwrite=given.overwrite)
    if given.out is not None and Path(given.out).suffix == ".nc":
        raise InputError(f"{given.out} would be a folder, which holds posterior.nc. Give a name without .nc.")
    check_positive(coplanar_deg=given.coplanar_deg)
    record = Record("fit", given.seed)
    job = Sampling(record, given.chains, given.draws, given.bayes_factors, checkpoint_path(given.checkpoint, given.out))
    with record.keeping_warnings():
        terms = _images(record, given.maps, given.limits)
        terms += read_terms(record, given)
    if not terms:
        raise InputError("There is nothing to fit. Give maps, --limits, --astrometry, --rv or --hgca.")
    observed = Observed.of(terms, given.radec_deg, given.proper_motion_mas_yr)
    flux_units = {epoch.unit for epoch in observed.epochs}
    priors = plain(given.priors, "priors", flux_unit=flux_units.pop() if len(flux_units) == 1 else "")
    photometric = None if given.evolution is None else as_photometric(given.evolution)
    if photometric is None and given.age_myr is not None:
        record.warn("age_myr is not used, as there is no evolutionary grid. Give one as --evolution.")
    if photometric is not None and (given.age_myr is None or not observed.epochs):
        raise InputError("An evolutionary grid needs the star's age_myr, and maps or limits whose fluxes it explains.")
    record.add_inputs([photometric and photometric.grid])
    choice = FluxChoice(given.flux_model or ("auto" if photometric is None else "evolution"), observed, photometric)

    with jax.enable_x64(True):
        names = fit_priors.planet_names(given.planets, priors or {}, observed)
        chosen = fit_priors.planet_priors(names, priors or {}, given.sma_au)
        star = {name: getattr(given, name) for name in ("mass_msun", "parallax_mas", *["age_myr"] * bool(photometric))}
        model = SystemModel(
            names=tuple(chosen),
            priors={name: _dynamical(own, observed, choice) for name, own in chosen.items()},
            star={name: fit_priors.star_prior(value, name) for name, value in star.items()},
            astrometry=next(iter(observed.astrometry), None),
            velocities=next(iter(observed.velocities), None),
            star_motions=tuple(observed.star_motions),
            instruments=fit_priors.instrument_priors(given.instruments or {}, observed),
            coplanar_deg=given.coplanar_deg and float(given.coplanar_deg),
            non_crossing=bool(given.non_crossing),
            alike=fit_priors.alike(chosen, observed),
            outlier_prob=fit_priors.outlier_prob(given.outlier_prob, observed),
        )
        choice.check(chosen, model.star)
        tracks: dict[str, Track] = {}
        sets = model.alike
        if observed.epochs:
            with record.timed("search"):
                model, tracks = _with_images(model, chosen, choice, given.start, record)
        record.settings |= fit_priors.described(
            {"star": model.star, "priors": model.priors, "instruments": model.instruments}
        )
        record.settings |= {"planets": names, "coplanar_deg": given.coplanar_deg, "non_crossing": given.non_crossing}
        record.settings["outlier_prob"] = model.outlier_prob
        # The terms of images are relative to there being no planet.
        known = {"no_planet": Evidence(0.0, 0.0)} if len(terms) == len(observed.epochs) else {}
        tied = [name for names in sets for name in names if name in tracks and tracks[name].secure]
        posterior = job.run(model, model.names, observed, tracks, known, tied)

        def refit() -> Posterior:
            log.info("The data are not explained. Fitting again with outliers allowed, to find any wrong rows.")
            tolerant = dataclasses.replace(model, outlier_prob=USUAL_OUTLIER_PROB)
            quiet = QuietRecord("fit", given.seed)
            brief = Sampling(quiet, 4, _REFIT_DRAWS, bayes_factors=False, checkpoint=None, rounds=1)
            with record.timed("outliers"):
                return brief.run(tolerant, model.names, observed, tracks, tied=tied)

        check_fit(posterior, refit if observed.objects and model.outlier_prob is None else None)
    if not posterior.failed:
        check_bounds(posterior, model)
    if given.out is not None:
        posterior.save(given.out, overwrite=given.overwrite)
        Path(job.checkpoint or "").unlink(missing_ok=True)
    return posterior


def _images(record: Record, maps: Any, limits: Any) -> list[Any]:
    record.add_inputs((maps := expand(maps)) + (limits := expand(limits)))
    limits = [as_limits(item) for item in limits]
    for item in limits:
        if not isinstance(item, AbstractLimits):
            raise InputError(f"Limits must be a path or a result of read_limits, not {type(item).__name__}.")
    maps = [own for item in maps for own in with_fringes_reduced(item, record)]
    return [item if isinstance(item, ReducedPixels) else as_maps([item])[0] for item in maps] + limits


def read_terms(record: Record, named: TableKeywords) -> list[Any]:
    """Read all data that are not images, as one term of each kind."""
    tables = {kind: expand(getattr(named, kind)) for kind in ("astrometry", "rv", "relative_rv")}
    hgca, hip_id, hipparcos, gaia_scans = named.hgca, named.hip_id, named.hipparcos, named.gaia_scans
    given = [item for items in tables.values() for item in items]
    record.add_inputs([*(getattr(item, "source", item) for item in given), hgca, hipparcos, gaia_scans])
    unread = {
        kind: [item for item in items if not isinstance(item, Astrometry | Velocities)]
        for kind, items in tables.items()
    }
    terms: list[Any] = [item for item in given if isinstance(item, Astrometry | Velocities)]
    terms += read_measurements(**unread)
    if isinstance(hgca, str | os.PathLike):
        scans = hipparcos if isinstance(hipparcos, str | os.PathLike) else None
        hgca = read_hgca(hgca, hip_id, hipparcos=scans, gaia_scans=gaia_scans)
    elif hip_id is not None or gaia_scans is not None or not isinstance(hgca, ProperMotions | None):
        raise InputError("hip_id and gaia_scans go with hgca, the path of the Hipparcos-Gaia catalogue.")
    terms += [hgca, hipparcos if isinstance(hipparcos, Abscissae | None) else read_hipparcos(hipparcos)]
    terms = [term for term in terms if term is not None]
    if len({type(term) for term in terms}) < len(terms):
        raise InputError("Give several tables as paths, or read them together: read_astrometry and read_rv take lists.")
    return terms


def _dynamical(priors: Mapping[str, Any], observed: Observed, choice: FluxChoice) -> dict[str, Any]:
    """Build the model with priors on the elements, and on the mass if the data need one."""
    chosen = {name: prior for name, prior in priors.items() if name not in fit_priors.FLUX_PRIORS}
    if choice.evolution is not None:
        grid = choice.evolution.fluxes(observed.epochs, choice.groups, measured=False).grid
        chosen.setdefault("mass_mjup", dist.LogUniform(*np.exp(grid.log_mass_mjup[[0, -1]]).tolist()))
    if observed.star_motions or any(term.stellar_instruments for term in observed.velocities):
        chosen.setdefault("mass_mjup", dist.LogUniform(*fit_priors.DEFAULT_MASS_MJUP))
    return chosen


def _with_images(
    model: SystemModel, priors: Mapping[str, Mapping[str, Any]], choice: FluxChoice, start: Track | None, record: Record
) -> tuple[SystemModel, dict[str, Track]]:
    """Add the images and fluxes to a model.

    Also return the tracks that set the fluxes' priors and the pixels' patches.
    """
    observed, groups, count = choice.observed, choice.groups, len(choice.observed.maps)
    for k, limit in enumerate(observed.limits, count):
        if count and groups[k] not in groups[:count] and choice.evolution is None:
            record.warn(
                f"{limit.name} shares no band and physical unit with a map, so it says next to nothing about "
                "the orbit. Give it the maps' band and unit. For other units, use --flux-model common-flux."
            )

    def with_fluxes(images: Images, tracks: Sequence[Track]) -> SystemModel:
        own = {name: {key: p[key] for key in fit_priors.FLUX_PRIORS if key in p} for name, p in priors.items()}
        return dataclasses.replace(model, images=images, fluxes={n: choice.model(own[n], tracks) for n in model.names})

    images = Images.of(observed.maps, observed.limits, crowded=len(model.names) > 1)
    if (size := sum(term.size for term in images.exact.values())) > _SLOW_DATA:
        log.warning(
            f"Each step evaluates {size:,} interferometric data, so this fit may take from minutes to hours. Where "
            "each epoch is a detection with no alias, the rows that measure saves take seconds as --astrometry."
        )
    if start is not None and model.names == ("",):
        tracks = {"": start}
    else:
        tracks = starting_tracks(with_fluxes(images, []), model.names, observed, groups[:count], record.seed)
    model, tracks = _named_outwards(model, tracks)
    found = [tracks[name] for name in model.names if name in tracks]
    if len(found) == len(model.names):
        offsets_mas, snr = np.array([track.offsets_mas for track in found]), np.array([track.snr for track in found])
        images = images.with_starting_tracks(observed.maps, offsets_mas, snr)
    model = with_fluxes(dataclasses.replace(images, patches=_patches(observed, found)), found)
    firsts = [observed.epochs[groups.index(group)] for group in sorted(set(groups))]
    record.settings |= {
        "flux_model": choice.name,
        "flux_group_of_each_epoch": groups,
        "flux_bands_and_units": [(epoch.band, epoch.unit) for epoch in firsts],
        "flux_priors": fit_priors.described({name: getattr(law, "prior", None) for name, law in model.fluxes.items()}),
    }
    return model, tracks


def _named_outwards(model: SystemModel, tracks: dict[str, Track]) -> tuple[SystemModel, dict[str, Track]]:
    """Give planets that are alike the secure tracks first, from the star outwards. Only the rest could still swap."""
    tracks, sets, ways = dict(tracks), [], 1
    for names in model.alike:
        found = [tracks.pop(name) for name in names if name in tracks]
        found.sort(key=lambda track: (not track.secure, np.linalg.norm(track.offsets_mas)))
        tracks |= dict(zip(names, found, strict=False))
        sets.append(names[(count := sum(track.secure for track in found)) :])
        ways *= math.perm(len(names), count)
    return dataclasses.replace(model, alike=tuple(sets), log_labellings=math.log(ways)), tracks


def _patches(observed: Observed, tracks: Sequence[Track]) -> dict[int, Patches]:
    places = {k: [track.offsets_mas[k] for track in tracks if np.isfinite(track.snr[k])] for k in observed.pixels}
    return {k: observed.pixels[k].near(offsets_mas) for k, offsets_mas in places.items() if offsets_mas}
