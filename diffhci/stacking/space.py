"""The orbits that a search covers, and how many trial orbits that takes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from diffhci.core.errors import InputError
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.orbits.orbit import Orbit

MAX_ECC = 0.95
_PROBES, _PILOT = 96, 2**16
_KEPT_SIGNAL = 0.75


class OrbitSpace(eqx.Module):
    """Log-uniform in size, uniform in eccentricity and phase, isotropic. Pairs are mean and sigma.

    ``fixed`` gives elements that have one value.
    """

    sma_range_au: np.ndarray
    mtot_msun: np.ndarray
    parallax_mas: np.ndarray
    fixed: dict[str, float]

    def held(self, orbit: Orbit) -> Orbit:
        values = {name: jnp.full_like(getattr(orbit, name), value) for name, value in self.fixed.items()}
        return dataclasses.replace(orbit, **values)

    def draw(self, key: Array, n_shapes: int, n_orientations: int) -> Orbit:
        """Elements whose three angles have ``n_orientations`` values, and the others ``n_shapes``."""
        shape_key, star_key, angle_key = jax.random.split(key, 3)
        size, ecc, tau = jax.random.uniform(shape_key, (3, n_shapes), jnp.float32)
        mass, parallax = jax.random.truncated_normal(star_key, -2, 2, (2, n_shapes), jnp.float32)
        tilt, aop, pan = jax.random.uniform(angle_key, (3, n_orientations), jnp.float32)
        low, high = self.sma_range_au
        orbit = Orbit(
            sma_au=low * (high / low) ** size,
            ecc=MAX_ECC * ecc,
            inc_deg=jnp.degrees(jnp.arccos(2 * tilt - 1)),
            aop_deg=360 * aop,
            pan_deg=(360 if "aop_deg" in self.fixed else 180) * pan,  # the other half mirrors these tracks
            tau=tau,
            mtot_msun=self.mtot_msun[0] + mass * self.mtot_msun[1],
            parallax_mas=self.parallax_mas[0] + parallax * self.parallax_mas[1],
        )
        return self.held(orbit)


def visible_space(
    maps: Sequence[LikelihoodMap], sma_range_au: Sequence[float], mtot_msun: Any, parallax_mas: Any, **fixed: float
) -> OrbitSpace:
    """The range, less the orbits too small to leave the mask and those far wider than the field."""
    seen_au = np.concatenate([m.grid.separations_mas()[m.seen] for m in maps]) / parallax_mas[0]
    inner_au = max(seen_au.min(), min(m.fwhm_mas for m in maps) / parallax_mas[0])
    low, high = sma_range_au
    if high * (1 + MAX_ECC) < inner_au or low * (1 - MAX_ECC) > seen_au.max():
        raise InputError(
            f"Orbits of {low:g} to {high:g} au are never seen: at a parallax of {parallax_mas[0]:g} mas the maps "
            f"cover {inner_au:.3g} to {seen_au.max():.3g} au. Check the range and the parallax."
        )
    low = max(low, inner_au / (1 + MAX_ECC))
    high = min(high, 10 * max(low, seen_au.max()))
    return OrbitSpace(np.array([low, high]), np.array(mtot_msun, float), np.array(parallax_mas, float), fixed)


def orbits_needed(space: OrbitSpace, maps: Sequence[LikelihoodMap], key: Array) -> float:
    """About how many random orbits bring one within 75% of the signal of nine in ten visible planets.

    A pilot bank gives each probe orbit's distances to its neighbours. Their growth gives the dimension
    of the tracks near it, and so the number of orbits at which the nearest is close enough.
    """
    pilot, probes = _pilot_tracks(space, np.array([m.date() for m in maps]), key)
    probes = np.asarray(probes)
    seen = np.stack([np.isfinite(m.at(m.flux, probes[:, k])) for k, m in enumerate(maps)], axis=1)
    visible = seen.mean(axis=1) >= 0.5
    if not visible.any():
        return 0.0
    widths_mas = np.array([m.fwhm_mas for m in maps], np.float32)[:, None]
    pilot = np.asarray(pilot) / widths_mas
    needed = []
    for track, where in zip(probes[visible][:_PROBES] / widths_mas, seen[visible], strict=False):
        gap = (pilot[:, where] - track[where]).reshape(_PILOT, -1)
        nearest = np.sort(np.partition(np.einsum("ij,ij->i", gap, gap) / where.sum(), 32)[:32])
        dimension = np.clip(2 / np.mean(np.log(nearest[-1] / nearest[:-1])), 2, 6)
        allowed = -math.log(_KEPT_SIGNAL) / (2 * math.log(2))  # mean squared distance, in FWHM
        needed.append(3 * _PILOT / 32 * (nearest[-1] / allowed) ** (dimension / 2))  # three near enough, on average
    return float(np.quantile(needed, 0.9))


@jax.jit
def _pilot_tracks(space: OrbitSpace, epochs_mjd: Array, key: Array) -> tuple[Array, Array]:
    count = _PILOT + 16 * _PROBES
    tracks = jax.vmap(lambda orbit: orbit.offset_mas(epochs_mjd))(space.draw(key, count, count)).astype(jnp.float32)
    return tracks[:_PILOT], tracks[_PILOT:]
