"""``sample``: NUTS on a NumPyro model, started from the tracks that its maps hold."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from diffhci.core.errors import InputError
from diffhci.core.flux_groups import flux_groups
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.inference import nuts
from diffhci.inference.priors import ELEMENTS
from diffhci.inference.target import Target, orbit_priors
from diffhci.pipeline.inputs import check_count, check_independent
from diffhci.pipeline.posterior import MAX_R_HAT, Posterior
from diffhci.pipeline.result import Record
from diffhci.pipeline.search_plan import plan_search
from diffhci.stacking.declared import narrowed
from diffhci.stacking.score import Score
from diffhci.stacking.space import OrbitSpace, visible_space
from diffhci.stacking.stack import Stack
from diffhci.stacking.tracks import Track, subtract_source

_MAX_ROUNDS = 8
_WARMUP = 1000
_ENOUGH_SAMPLES = 800


def sample(
    model: Callable[[], Any], *, init_from: Sequence[Any] = (), chains: int = 4, draws: int = 1000, seed: int = 0
) -> Posterior:
    """Sample a NumPyro model that takes no arguments.

    The maps among ``init_from`` are searched for a track for each :func:`sample_orbit` in the model, and
    the chains start there. They run ``draws`` at a time until they agree, for up to eight rounds.
    """
    check_count(0, seed=seed)
    maps = [term for term in init_from if isinstance(term, LikelihoodMap)]
    check_independent([term for term in init_from if hasattr(term, "date")])
    record = Record("sample", seed)
    with jax.enable_x64(True):
        priors, tracks, left = orbit_priors(model), {}, maps
        with record.timed("search"):
            for name in priors if maps else ():
                tracks[name] = starting_track(left, flux_groups(maps), priors[name], record)
                left = subtract_source(left, tracks[name])
        return run_chains(model, priors, maps, tracks, record, chains=chains, draws=draws)


def search_space(maps: Sequence[LikelihoodMap], priors: Mapping[str, Any]) -> OrbitSpace:
    """The part of an orbit's prior that the maps can see."""

    def values(name: str) -> np.ndarray:
        prior = priors[name]
        return np.asarray(
            prior.sample(jax.random.key(0), (20_000,)) if isinstance(prior, dist.Distribution) else [prior]
        )

    sma_au = values("sma_au")
    fixed = {
        name: np.array([priors[name]], float) for name in ELEMENTS[1:6] if isinstance(priors.get(name), int | float)
    }
    mass, parallax = [
        (values(name).mean(), min(values(name).std(), values(name).mean() / 3))
        for name in ("mtot_msun", "parallax_mas")
    ]
    return narrowed(visible_space(maps, (max(sma_au.min(), 1e-6), sma_au.max()), mass, parallax), fixed)


def starting_track(
    maps: Sequence[LikelihoodMap], groups: tuple[int, ...], priors: Mapping[str, Any], record: Record
) -> Track:
    """The peak of the likelihood that the sampler sees, so with the maps' noise taken as they state it."""
    score = Score.of(groups)
    searcher = plan_search(maps, score, search_space(maps, priors), Record("search", record.seed))
    return next(searcher.tracks(maps, Stack.of(maps, [m.significance for m in maps], score)))


def run_chains(
    model: Callable[[], Any],
    priors: Mapping[str, Any],
    maps: Sequence[LikelihoodMap],
    tracks: Mapping[str, Track],
    record: Record,
    *,
    chains: int,
    draws: int,
) -> Posterior:
    """Sample until the chains agree, and record how well they do. Call it with float64 on."""
    check_count(2, chains=chains)
    check_count(1, draws=draws)
    with record.timed("sample"):
        target = Target(model, priors, tracks, np.array([m.date() for m in maps]))
        rounds = nuts.rounds(target, n_chains=chains, n_warmup=_WARMUP, n_draws=draws, seed=record.seed)
        for _, (variables, stats) in zip(range(_MAX_ROUNDS), rounds, strict=False):
            if stats["lp"].shape[1] < 20:
                raise InputError("The chains stay outside the priors' bounds: the planet's track does not fit them.")
            posterior = Posterior(variables, stats, tuple(priors), list(maps), record)
            r_hat, samples = posterior.summary["r_hat"].max(), posterior.summary["ess_bulk"].min()
            if r_hat < (1 + MAX_R_HAT) / 2 and samples > _ENOUGH_SAMPLES:
                break
    for track in tracks.values():
        if not track.secure:
            record.warn(
                f"The best track scores only {track.score:.1f}, which noise may reach. These draws describe "
                "that track if it is real; they do not weigh it against other tracks, or against no planet."
            )
    divergent = float(stats["diverging"].mean())
    record.settings |= {"chains": chains, "warmup": _WARMUP, "draws": stats["lp"].shape[1]}
    record.diagnostics |= {"max_r_hat": r_hat, "min_ess_bulk": samples, "divergences": int(stats["diverging"].sum())}
    if not r_hat < MAX_R_HAT:
        record.warn(f"The chains disagree (R-hat {r_hat:.3f}), so these draws are not a posterior yet.")
    if divergent > 0.01:
        record.warn(f"{divergent:.1%} of NUTS steps diverged, so the posterior's tails may be too thin.")
    return posterior
