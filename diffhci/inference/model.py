"""The standard model: one planet's orbit and flux, seen in maps and missed by limits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from diffhci.core.likelihood_map import Alignment, LikelihoodMap, map_log_likelihood
from diffhci.core.limits import AbstractLimits
from diffhci.core.spline import SkySurface
from diffhci.inference.priors import sample_orbit

_FLUX_PRIOR_WIDTH = 10.0


def flux_scales(
    maps: Sequence[LikelihoodMap], limits: Sequence[AbstractLimits], groups: Sequence[int], found: np.ndarray
) -> np.ndarray:
    """For each group, the width of a half-normal prior that is flat over all that the data allow.

    ``found`` is, for each map, the size of the flux and error along the starting track.
    """
    typical = [5 * np.median(m.sigma[m.seen]) for m in maps] + [np.nanmedian(limit.flux_limit) for limit in limits]
    sizes = np.fmax(typical, np.pad(found, (0, len(limits))))
    return _FLUX_PRIOR_WIDTH * np.array([sizes[np.equal(groups, group)].max() for group in range(max(groups) + 1)])


def planet_model(
    maps: Sequence[LikelihoodMap],
    limits: Sequence[AbstractLimits],
    groups: Sequence[int],
    orbit_priors: Mapping[str, Any],
    flux_prior: dist.Distribution,
) -> Callable[[], None]:
    """A NumPyro model. ``groups`` indexes ``flux`` for each map and then each limit.

    Each map's star position, north and scale are sampled where they are uncertain.
    """
    dates_mjd = np.array([m.date() for m in maps] + [limit.date() for limit in limits])
    surfaces = SkySurface.stack([m.surface for m in maps], [m.grid for m in maps]) if maps else None
    ties = np.array([[m.alignment.star_mas, m.alignment.north_deg, m.alignment.scale] for m in maps])

    def on_map(surface: SkySurface, offset_mas: Any, flux: Any, tie: Any, errors: Any) -> Any:
        return map_log_likelihood(surface, Alignment(*tie).apply(offset_mas, errors), flux)

    def model() -> None:
        offsets_mas = sample_orbit("", **orbit_priors).offset_mas(dates_mjd)
        fluxes = jnp.atleast_1d(numpyro.sample("flux", flux_prior))[np.array(groups)]
        if surfaces is not None:
            errors = jnp.zeros((len(maps), 4))
            if ties.any():
                errors = numpyro.sample("_alignment", dist.Normal(errors).to_event(2))
            each = jax.vmap(on_map)(surfaces, offsets_mas[: len(maps)], fluxes[: len(maps)], ties, errors)
            numpyro.factor("maps", each.sum())
        for k, limit in enumerate(limits, len(maps)):
            numpyro.factor(f"limits_{k}", limit.log_prob_missed(offsets_mas[k], fluxes[k]))

    return model
