"""A NumPyro model as a density on one flat vector, with its orbits anchored on tracks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float
from numpyro import handlers
from numpyro.infer.util import constrain_fn, potential_energy

from diffhci.core.errors import InputError
from diffhci.inference import anchored
from diffhci.inference.priors import ELEMENTS, TURNS, OrbitSites, can_anchor, ecc_range, site
from diffhci.orbits.orbit import Orbit
from diffhci.stacking.tracks import Track

_TRIES_PER_CHAIN = 256


def orbit_priors(model: Callable[[], Any]) -> dict[str, dict[str, Any]]:
    """The priors of each orbit that the model samples, by name and then by element."""
    sites = OrbitSites()
    with sites.watching():
        handlers.seed(model, 0)()
    return sites.priors


class Target:
    """The posterior in unconstrained coordinates. Use it with float64 on."""

    def __init__(
        self, model: Callable[[], Any], priors: Mapping[str, Any], tracks: Mapping[str, Track], dates_mjd: np.ndarray
    ) -> None:
        """``tracks`` gives the starting track of each orbit that has one, through maps of these dates."""
        self._user_model, self._priors, self._tracks = model, priors, tracks
        self._anchors_mjd = {
            name: _anchor_mjd(track, dates_mjd) for name, track in tracks.items() if can_anchor(priors[name])
        }
        shapes = jax.eval_shape(functools.partial(self._draw, {}), jax.random.key(0))
        self._unravel = ravel_pytree(jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes))[1]

    def _model(self) -> None:
        with OrbitSites(self._anchors_mjd).watching():
            self._user_model()

    def potential(self, point: Float[Array, " parameter"]) -> Array:
        return potential_energy(self._model, (), {}, self._unravel(point))

    def starts(self, n_chains: int, seed: int) -> Float[np.ndarray, "chain parameter"]:
        """Each chain takes one of the search's peaks, by its likelihood, and the best of many prior draws there."""
        rng, orbits = np.random.default_rng(seed), {}
        for name, track in self._tracks.items():
            scores, peaks = track.peaks
            chosen = np.argmax(scores**2 / 2 + rng.gumbel(size=(n_chains, len(scores))), axis=1)
            orbits[name] = jax.tree.map(lambda element, chosen=chosen: element[chosen].repeat(_TRIES_PER_CHAIN), peaks)

        def attempt(orbits: dict[str, Orbit], key: Array) -> tuple[Array, Array]:
            point = ravel_pytree(self._draw(orbits, key))[0]
            return point, self.potential(point)

        keys = jax.random.split(jax.random.key(seed), n_chains * _TRIES_PER_CHAIN)
        points, energies = jax.device_get(jax.jit(jax.vmap(attempt))(orbits, keys))
        energies = np.where(np.isfinite(energies), energies, np.inf).reshape(n_chains, -1)
        if np.isinf(energies.min(axis=1)).any():
            raise InputError("The model's density is zero or NaN at every starting point. Check its priors.")
        return points[np.arange(n_chains) * _TRIES_PER_CHAIN + energies.argmin(axis=1)]

    def _draw(self, orbits: Mapping[str, Orbit], key: Array) -> dict[str, Array]:
        """Unconstrained values of every latent site: the orbits where given, and the rest from the prior."""
        given: dict[str, Array] = {}
        for name, orbit in orbits.items():
            flip = 180.0 * jax.random.bernoulli(key)  # a prior on the node may allow only one mirror image
            orbit = Orbit(**vars(orbit) | {"aop_deg": orbit.aop_deg + flip, "pan_deg": orbit.pan_deg + flip}).wrapped()
            given |= _site_values(name, orbit)
            if name in self._anchors_mjd:
                limits = ecc_range(self._priors[name]["ecc"])
                given[f"_{site(name, 'anchored')}"] = anchored.from_orbit(orbit, self._anchors_mjd[name], limits)
        trace = handlers.trace(handlers.substitute(handlers.seed(self._model, key), given)).get_trace()
        latent = {label: s for label, s in trace.items() if s["type"] == "sample" and not s["is_observed"]}
        free = {label: dist.biject_to(s["fn"].support).inv(s["value"]) for label, s in latent.items()}
        return jax.tree.map(lambda value: jnp.where(jnp.isfinite(value), value, 0.0), free)

    def variables(self, point: Float[Array, " parameter"], key: Array) -> tuple[dict[str, Array], Array]:
        """The model's named variables at a draw, and whether the draw lies within the priors' bounds.

        Each orbit first takes either of its mirror images, with their posterior odds. That Gibbs step
        gives the two their right weights, although no chain may cross between them.
        """
        for k, name in enumerate(self._anchors_mjd):
            label, parts = f"_{site(name, 'anchored')}", self._unravel(point)
            pair = jnp.stack([point, ravel_pytree(parts | {label: anchored.mirror(parts[label])})[0]])
            point = pair[jax.random.categorical(jax.random.fold_in(key, k), -jax.vmap(self.potential)(pair))]
        values = constrain_fn(self._model, (), {}, self._unravel(point), return_deterministic=True)
        inside = jnp.all(jnp.array([True, *(values[f"_{site(name, 'inside')}"] for name in self._anchors_mjd)]))
        return {label: value for label, value in values.items() if not label.startswith("_")}, inside


def _site_values(name: str, orbit: Orbit) -> dict[str, Array]:
    """An orbit as values for whichever plain sites its priors use."""
    values = {site(name, element): getattr(orbit, element) for element in ELEMENTS}
    values[f"_{site(name, 'inc_deg')}"] = jnp.cos(jnp.radians(orbit.inc_deg))
    for element, period in TURNS.items():
        angle = 2 * jnp.pi * getattr(orbit, element) / period
        values[f"_{site(name, element)}"] = 3 * jnp.array([jnp.cos(angle), jnp.sin(angle)])
    return values


def _anchor_mjd(track: Track, dates_mjd: np.ndarray) -> float:
    """The date by which half of the track's signal has arrived."""
    order = np.argsort(dates_mjd)
    snr = np.nan_to_num(track.snr)[order]
    signal = np.cumsum(snr.clip(min=1e-3) ** 2)
    return float(dates_mjd[order][np.searchsorted(signal, signal[-1] / 2)])
