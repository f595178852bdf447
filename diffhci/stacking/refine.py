"""Climbing from trial orbits to the nearest peak of the score, on the smooth maps."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffhci.core.sky import turn
from diffhci.orbits.orbit import REFERENCE_MJD, Orbit, period_days
from diffhci.stacking.score import Stack
from diffhci.stacking.space import MAX_ECC, OrbitSpace

_STEPS = 40


@jax.jit
def refine(stack: Stack, space: OrbitSpace, starts: Orbit, turns_deg: Array) -> tuple[Float[Array, " start"], Orbit]:
    """Scores and orbits after damped Gauss-Newton steps, with mass and parallax held by their priors.

    On a short arc the score is a long curved ridge. The metric of the track on the sky supplies that
    shape, which first-order steps would take thousands of iterations to follow.
    """
    middle = stack.days.mean()
    star = jnp.stack([space.mtot_msun, space.parallax_mas])
    lower = jnp.array([jnp.log(space.sma_range_au[0]), 0, *[-jnp.inf] * 4, -2.5, -2.5])
    upper = jnp.array([jnp.log(space.sma_range_au[1]), MAX_ECC, *[jnp.inf] * 4, 2.5, 2.5])
    prior_precision = jnp.array([0.0] * 6 + [1.0] * 2)

    def to_orbit(theta: Array) -> Orbit:
        sma_au, (mass, parallax) = jnp.exp(theta[0]), star[:, 0] + theta[6:] * star[:, 1]
        inc, aop, pan = jnp.degrees(theta[2:5])
        tau = middle / period_days(sma_au, mass) - theta[5] / (2 * jnp.pi)
        return space.held(Orbit(sma_au, theta[1], inc, aop, pan, tau, mass, parallax))

    def from_orbit(orbit: Orbit) -> Array:
        phase = 2 * jnp.pi * (middle / period_days(orbit.sma_au, orbit.mtot_msun) - orbit.tau)
        angles = jnp.radians(jnp.array([orbit.inc_deg, orbit.aop_deg, orbit.pan_deg]))
        pulls = (jnp.array([orbit.mtot_msun, orbit.parallax_mas]) - star[:, 0]) / jnp.where(
            star[:, 1], star[:, 1], jnp.inf
        )
        return jnp.array([jnp.log(orbit.sma_au), orbit.ecc, *angles, phase, *pulls])

    def track(theta: Array) -> Array:
        return turn(to_orbit(theta).offset_mas(REFERENCE_MJD + stack.days), -turns_deg)

    def look(theta: Array) -> tuple[Array, Array, Array]:
        """The log posterior, its gradient, and the curvature that a planet of this score would give."""
        jacobian, offsets_mas = jax.jacfwd(lambda t: (track(t),) * 2, has_aux=True)(theta)
        squared, slope = jax.value_and_grad(stack.squared_score)(offsets_mas)
        scaled = jacobian / stack.fwhm_mas[:, None, None]
        metric = 4 * math.log(2) * jnp.einsum("eki,ekj->ij", scaled, scaled) / len(scaled)
        value = (squared - prior_precision @ theta**2) / 2
        gradient = jnp.einsum("ek,eki->i", slope, jacobian) / 2 - prior_precision * theta
        return value, gradient, squared * metric + jnp.diag(prior_precision)

    def step(state: Any, _: None) -> tuple[Any, None]:
        damping, theta, value, gradient, curvature = state
        free = ~(((theta <= lower) & (gradient < 0)) | ((theta >= upper) & (gradient > 0)))
        damped = curvature * jnp.outer(free, free) * (1 + damping / 30) + damping * jnp.eye(8)
        trial = jnp.clip(theta + jnp.linalg.solve(damped, gradient * free), lower, upper)
        seen = look(trial)
        accepted, refused = (jnp.maximum(damping / 3, 0.01), trial, *seen), (damping * 4, *state[1:])
        return jax.tree.map(lambda new, old: jnp.where(seen[0] > value, new, old), accepted, refused), None

    def climb(start: Orbit) -> tuple[Array, Orbit]:
        nothing = jnp.array(-jnp.inf), jnp.zeros(8), jnp.zeros((8, 8))  # so the first step only looks
        theta = jax.lax.scan(step, (jnp.array(90.0), from_orbit(start), *nothing), length=_STEPS)[0][1]
        return jnp.sqrt(stack.squared_score(track(theta))), to_orbit(theta).wrapped()

    return jax.vmap(climb)(starts)
