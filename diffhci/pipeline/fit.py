"""``fit``: the joint posterior of one planet's orbit and flux."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from diffhci.core.errors import InputError, unknown_name
from diffhci.core.flux_groups import describe_flux_groups, flux_groups
from diffhci.inference.model import flux_scales, planet_model
from diffhci.inference.priors import DEFAULT_SMA_AU, ELEMENTS, can_anchor
from diffhci.inference.target import orbit_priors
from diffhci.io.exposure import expand
from diffhci.io.folder import PathLike, check_destination
from diffhci.io.limits import read_limits
from diffhci.io.maps import as_maps
from diffhci.pipeline.inputs import check_count, check_independent, mean_and_sigma, value_range
from diffhci.pipeline.posterior import Posterior
from diffhci.pipeline.result import Record
from diffhci.pipeline.sample import run_chains, starting_track
from diffhci.stacking.tracks import Track


def fit(
    maps: Any = (),
    *,
    limits: Any = (),
    mass_msun: Any,
    parallax_mas: Any,
    sma_au: Any = None,
    priors: Mapping[str, Any] | None = None,
    flux_model: str = "auto",
    start: Track | None = None,
    chains: int = 4,
    draws: int = 1000,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Posterior:
    """Sample one planet's orbit and flux, given maps and the limits of epochs whose maps are lost.

    Args:
        maps: Likelihood maps, or their paths.
        limits: Contrast curves or maps of limits in which the planet was not seen, or their paths.
        mass_msun: The total mass: a value, or a value and its standard deviation. So is ``parallax_mas``.
        sma_au: The ends of a log-uniform prior; 0.001 and 10,000 by default.
        priors: NumPyro distributions, or fixed values, for any of the six elements; and a distribution
            for ``flux``. The defaults are orbitize!'s, and a flux that is positive and otherwise flat.
        flux_model: ``common-flux``, ``free-flux``, or ``auto``, which shares a flux where the units allow it.
        start: A track from ``search`` through the same maps. By default they are searched here.
        draws: Per chain and round. Rounds go on until the chains agree, for up to eight.
        out: A folder in which to save the result.
    """
    check_destination(out, overwrite=overwrite)
    check_count(0, seed=seed)
    record, map_sources, limit_sources = Record("fit", seed), expand(maps), expand(limits)
    record.add_inputs(map_sources + limit_sources)
    maps = as_maps(map_sources)
    limits = [read_limits(item) if isinstance(item, Path) else getattr(item, "map", item) for item in limit_sources]
    if not maps and not limits:
        raise InputError("There is nothing to fit. Give one or more maps, or --limits.")
    check_independent([*maps, *limits])
    groups = flux_groups([*maps, *limits], flux_model)
    for k, limit in enumerate(limits, len(maps)):
        if maps and groups[k] not in groups[: len(maps)]:
            record.warn(
                f"{limit.name} shares no band and physical unit with a map, so it says next to nothing about "
                "the orbit. If its fluxes are on the maps' scale, use --flux-model common-flux."
            )
    chosen = dict(priors or {})
    for name in chosen:
        if name not in (*ELEMENTS[:6], "flux"):
            raise unknown_name("prior", name, (*ELEMENTS[:6], "flux"))
    if sma_au is not None and "sma_au" in chosen:
        raise InputError("The semi-major axis has both a range and a prior. Give one.")
    star = {
        "mtot_msun": mean_and_sigma(mass_msun, "mass_msun"),
        "parallax_mas": mean_and_sigma(parallax_mas, "parallax_mas"),
    }
    record.settings = {**star, "flux_model": describe_flux_groups(groups), "flux_group_of_each_epoch": groups}

    with jax.enable_x64(True):
        flux_prior = chosen.pop("flux", None)
        chosen.setdefault(
            "sma_au", dist.LogUniform(*value_range(DEFAULT_SMA_AU if sma_au is None else sma_au, "sma_au"))
        )
        chosen |= {name: _positive_normal(*pair) for name, pair in star.items()}
        with record.timed("search"):
            if maps and (start is None or not can_anchor(chosen)):
                start = starting_track(maps, groups[: len(maps)], chosen, record)
        found = np.zeros(0) if start is None else (np.abs(start.snr) + 1) * start.sigma
        scales = flux_scales(maps, limits, groups, found).squeeze()
        if flux_prior is not None and not isinstance(flux_prior, dist.Distribution):
            raise InputError("The prior on flux must be a distribution, not a fixed value.")
        flux_prior = dist.HalfNormal(scales) if flux_prior is None else flux_prior
        record.settings["priors"] = {name: _describe(prior) for name, prior in (chosen | {"flux": flux_prior}).items()}
        model = planet_model(maps, limits, groups, chosen, flux_prior.expand(scales.shape).to_event())
        tracks = {} if start is None else {"": start}
        posterior = run_chains(model, orbit_priors(model), maps, tracks, record, chains=chains, draws=draws)
    record.settings["flux_unit_of_each_epoch"] = [epoch.unit for epoch in [*maps, *limits]]
    if out is not None:
        posterior.save(out, overwrite=overwrite)
    return posterior


def _positive_normal(mean: float, sigma: float) -> Any:
    return dist.TruncatedNormal(mean, sigma, low=0.0) if sigma else mean


def _describe(prior: Any) -> Any:
    if not isinstance(prior, dist.Distribution):
        return prior
    base = prior.base_dist if hasattr(prior, "base_dist") and not hasattr(prior, "high") else prior
    return {type(base).__name__: {name: getattr(base, name) for name in base.arg_constraints if hasattr(base, name)}}
