"""Checks on a finished posterior, each of which warns in plain words."""

from collections.abc import Mapping

import numpy as np
from scipy import stats

from diffhci.inference.model import SystemModel, instrument_site
from diffhci.inference.sites import site
from diffhci.pipeline.posterior import MAX_R_HAT, Posterior
from diffhci.stacking.noise import Noise
from diffhci.stacking.tracks import Track, subtract_source

_TOLERATED_DIVERGENCES = 0.005
_MISFIT = 1e-4
_BACKGROUND_BELOW = -1.0  # a log Bayes factor
_CROWDED_EDGE = 0.1  # of the draws, in the outer 2% of the prior


def check_chains(posterior: Posterior, enough_samples: int) -> None:
    record, diverging = posterior.record, posterior.stats["diverging"]
    record.diagnostics |= {
        "max_r_hat": posterior.r_hat,
        "min_ess_bulk": posterior.ess,
        "divergences": int(diverging.sum()),
        "jumps_accepted": float(posterior.stats["jumped"].mean()),
    }
    if not posterior.r_hat < MAX_R_HAT:
        record.warn(
            f"The chains disagree (R-hat {posterior.r_hat:.3f}), so these draws are not a posterior yet. "
            "Ask for more draws, or narrow the priors."
        )
    elif posterior.ess < enough_samples / 2:
        record.warn(f"The draws are worth only {posterior.ess:.0f} independent ones. Ask for more.")
    # A bright planet that comes out from behind the mask meets a cliff. Jumps go where NUTS then cannot.
    if np.mean(diverging & ~posterior.stats["jumped"]) > _TOLERATED_DIVERGENCES:
        record.warn(f"{diverging.mean():.1%} of NUTS steps diverged, so the posterior's tails may be too thin.")


def check_rivals(posterior: Posterior) -> None:
    for name in set(posterior.orbit_names) - set(posterior.undetected()):
        if (factor := posterior.bayes_factors.get(site(name, "background"))) and factor.log < _BACKGROUND_BELOW:
            posterior.record.warn(
                f"A background star fits better than {name or 'a planet'}, so the orbit may mean nothing."
            )


def check_noise(posterior: Posterior, tracks: Mapping[str, Track]) -> None:
    """The evidence takes the maps at their word. This looks for what the search would have corrected."""
    maps = left = list(posterior.observed.maps)
    if len(maps) < 2 or not any(0 < factor.log < 50 for factor in posterior.bayes_factors.values()):
        return
    for track in tracks.values():
        left = subtract_source(left, track)
    noise = Noise.of(left, maps)
    if noise.persistence > 0.1 or noise.scales.max() > 1 or noise.redundancy > 1.3:
        posterior.record.warn(
            "The maps' noise is larger than they state, or persists between them, so the Bayes factor against no "
            "planet is too high. Judge the detection by the false-alarm probability that search gives."
        )


def check_fit(posterior: Posterior, model: SystemModel) -> None:
    """Measurements that no orbit explains, and variables that press on the end of a grid or a default prior."""
    record = posterior.record
    for misfit in posterior.misfits:
        squares = np.sum(misfit.deviates**2, axis=-1)
        record.diagnostics.setdefault("chi_squared", {})[misfit.name] = [squares.sum(), misfit.deviates.size]
        if stats.chi2.sf(squares.sum(), misfit.deviates.size) < _MISFIT:
            worst = (
                f" {misfit.rows[squares.argmax()]} is worst, at {squares.max() ** 0.5:.1f} sigma."
                if misfit.rows
                else ""
            )
            record.warn(
                f"The best orbit misses {misfit.name}: chi-squared is {squares.sum():.0f} for {misfit.deviates.size} "
                f"numbers, so the intervals are too narrow.{worst} Check the units, mass and parallax, or add a jitter."
            )
    pressed = {site(name, "mass_mjup"): "its prior or grid" for name in model.names if "age_myr" in model.star}
    pressed |= {site(name, "sma_au"): "its prior" for name in model.names}
    pressed |= {instrument_site("jitter_ms", name): "its prior" for name in model.instruments.get("jitter_ms", ())}
    for label, limit in pressed.items():
        draws, (low, high) = posterior.draws[label], np.quantile(posterior.prior[label], [0.005, 0.995])
        if np.mean(draws > high) > _CROWDED_EDGE or (np.mean(draws < low) > _CROWDED_EDGE and "jitter" not in label):
            record.warn(
                f"{label} presses on the end of {limit}, near {np.median(draws):.3g}, so its value is only a bound."
            )
