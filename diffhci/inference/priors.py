"""Priors on an orbit, as one line of a NumPyro model."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from diffhci.inference import anchored
from diffhci.orbits.orbit import Orbit

type Prior = dist.Distribution | float

ELEMENTS = tuple(field.name for field in dataclasses.fields(Orbit))
TURNS = {"aop_deg": 360.0, "pan_deg": 360.0, "tau": 1.0}
"""The elements that wrap round, and their periods."""

DEFAULT_SMA_AU = (0.001, 1e4)
_WALL = 0.02


def site(name: str, variable: str) -> str:
    return f"{name}_{variable}" if name else variable


@dataclasses.dataclass
class OrbitSites:
    """What :func:`sample_orbit` is told of, and tells, a sampler that is watching.

    Attributes:
        anchors_mjd: For each orbit that is to be sampled in anchored coordinates, its anchor date.
        priors: Each orbit's priors, by element. None is the isotropic or uniform default.
    """

    anchors_mjd: Mapping[str, float] = dataclasses.field(default_factory=dict)
    priors: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _SITES.set(self)
        try:
            yield
        finally:
            _SITES.reset(token)


_SITES: contextvars.ContextVar[OrbitSites] = contextvars.ContextVar("orbit_sites")


def sample_orbit(
    name: str,
    *,
    mtot_msun: Prior,
    parallax_mas: Prior,
    sma_au: Prior | None = None,
    ecc: Prior | None = None,
    inc_deg: Prior | None = None,
    aop_deg: Prior | None = None,
    pan_deg: Prior | None = None,
    tau: Prior | None = None,
) -> Orbit:
    """Sample an orbit inside a NumPyro model. Its elements appear as ``{name}_sma_au`` and so on.

    Each prior is a NumPyro distribution, or a value that fixes the element. The defaults are orbitize!'s:
    log-uniform from 0.001 to 10,000 au, uniform in eccentricity and phase, and isotropic.

    Under :func:`diffhci.sample` the same prior is sampled in coordinates that suit images, unless one of
    the six elements is fixed. Under any other sampler the elements are plain sites.
    """
    priors = {
        "sma_au": dist.LogUniform(*DEFAULT_SMA_AU) if sma_au is None else sma_au,
        "ecc": dist.Uniform(0.0, 1.0) if ecc is None else ecc,
        "inc_deg": inc_deg,
        "aop_deg": aop_deg,
        "pan_deg": pan_deg,
        "tau": tau,
    }
    star = {"mtot_msun": mtot_msun, "parallax_mas": parallax_mas}
    sites = _SITES.get(OrbitSites())
    sites.priors[name] = priors | star
    mass, parallax = (_plain_site(name, element, prior) for element, prior in star.items())
    if name in sites.anchors_mjd:
        return _anchored_sites(name, priors, sites.anchors_mjd[name], mass, parallax)
    return Orbit(*(*(_plain_site(name, element, prior) for element, prior in priors.items()), mass, parallax))


def can_anchor(priors: Mapping[str, Any]) -> bool:
    """Whether none of the six elements is fixed."""
    return all(
        priors.get(element) is None or isinstance(priors[element], dist.Distribution) for element in ELEMENTS[:6]
    )


def support(prior: dist.Distribution) -> tuple[Any, Any]:
    return getattr(prior.support, "lower_bound", -jnp.inf), getattr(prior.support, "upper_bound", jnp.inf)


def ecc_range(prior: dist.Distribution) -> tuple[Any, Any]:
    low, high = support(prior)
    return jnp.maximum(low, 0.0), jnp.minimum(high, 1 - 1e-9)


def _plain_site(name: str, element: str, prior: Prior | None) -> Any:
    label = site(name, element)
    if isinstance(prior, dist.Distribution):
        return numpyro.sample(label, prior)
    if prior is not None:
        return numpyro.deterministic(label, jnp.asarray(prior, float))
    if element == "inc_deg":
        return numpyro.deterministic(
            label, jnp.degrees(jnp.arccos(numpyro.sample(f"_{label}", dist.Uniform(-1.0, 1.0))))
        )
    # The direction of a point in the plane has no edge for a sampler to stop at.
    point = numpyro.sample(f"_{label}", dist.Normal(jnp.zeros(2)).to_event(1))
    numpyro.factor(f"_{label}_ring", 4 * jnp.log(jnp.sum(point**2)))
    return numpyro.deterministic(label, jnp.arctan2(point[1], point[0]) / (2 * jnp.pi) % 1 * TURNS[element])


def _anchored_sites(name: str, priors: dict[str, Any], anchor_mjd: float, mass: Any, parallax: Any) -> Orbit:
    """A bound on an element is a curved wall in these coordinates, which NUTS would hit as a divergence.

    So the density falls steeply but smoothly beyond it, and ``_{name}_inside`` marks the draws to keep.
    Those follow the bounded prior exactly.
    """
    coordinates = numpyro.sample(
        f"_{site(name, 'anchored')}", dist.Normal(jnp.zeros(anchored.SIZE)).to_event(1).mask(False)
    )
    orbit, log_density = anchored.to_orbit(coordinates, anchor_mjd, mass, parallax, ecc_range(priors["ecc"]))
    outside: Array = jnp.zeros(())
    for element, prior in priors.items():
        value = getattr(orbit, element)
        if prior is not None:
            low, high = support(prior)
            if element in TURNS:
                centre = (low + high) / 2 if hasattr(prior.support, "upper_bound") else prior.mean
                value = (value - centre + TURNS[element] / 2) % TURNS[element] + centre - TURNS[element] / 2
            bounded = jnp.clip(value, low, high)
            log_density += prior.log_prob(bounded)
            if element == "sma_au":
                log_density += jnp.log(bounded)
                outside += jnp.log(value / bounded) ** 2
            else:
                outside += ((value - bounded) / TURNS.get(element, 360.0) * 2 * jnp.pi) ** 2
            if element == "inc_deg":
                log_density -= jnp.log(jnp.sin(jnp.radians(value)))
        numpyro.deterministic(site(name, element), value)
    numpyro.factor(f"_{site(name, 'prior')}", log_density - outside / (2 * _WALL**2))
    numpyro.deterministic(f"_{site(name, 'inside')}", outside == 0)
    return orbit
