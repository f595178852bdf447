"""NumPyro's NUTS on several chains at once, in rounds that the caller may stop."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpyro.infer.hmc import hmc

from diffhci.core.progress import track
from diffhci.inference.target import Target

STEPS_PER_CALL = 250

type Draws = dict[str, np.ndarray]
"""Arrays shaped ``[chain, draw, ...]``."""


def rounds(target: Target, *, n_chains: int, n_warmup: int, n_draws: int, seed: int) -> Iterator[tuple[Draws, Draws]]:
    """After each further ``n_draws`` per chain: all the variables so far, and the sampler's statistics.

    Chains run in threads, which needs no change to JAX's device settings.
    """
    warmup_calls, calls = (-(-count // STEPS_PER_CALL) for count in (n_warmup, n_draws))
    init_kernel, sample_kernel = hmc(potential_fn=target.potential, algo="NUTS")

    @jax.jit
    def start(point: Array, key: Array) -> Any:
        settings = {"dense_mass": True, "target_accept_prob": 0.9, "step_size": 0.01}
        return init_kernel(point, warmup_calls * STEPS_PER_CALL, rng_key=key, trajectory_length=None, **settings)

    @jax.jit
    def advance(state: Any) -> tuple[Any, tuple[Array, Array, dict[str, Array]]]:
        def step(state: Any, _: None) -> tuple[Any, Any]:
            state = sample_kernel(state)
            stats = {"diverging": state.diverging, "energy": state.energy, "n_steps": state.num_steps}
            return state, (state.z, jax.random.fold_in(state.rng_key, 0), stats | {"lp": -state.potential_energy})

        return jax.lax.scan(step, state, length=STEPS_PER_CALL)

    keys = jax.random.split(jax.random.key(seed + 1), n_chains)
    states = [start(point, key) for point, key in zip(target.starts(n_chains, seed), keys, strict=True)]
    compiled = advance.lower(states[0]).compile()
    variables = jax.jit(jax.vmap(target.variables))
    history: list[list[Any]] = [[] for _ in states]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for _ in track(range(warmup_calls), "Warming up NUTS"):
            states = [state for state, _ in pool.map(functools.partial(_call, compiled), states)]
        while True:
            for _ in track(range(calls), "Sampling"):
                for chain, (state, (points, keys, stats)) in enumerate(
                    pool.map(functools.partial(_call, compiled), states)
                ):
                    states[chain] = state
                    history[chain].append(jax.device_get((*variables(points, keys), stats)))
            yield _within_bounds(history)


def _call(function: Callable[[Any], Any], state: Any) -> Any:
    with jax.enable_x64(True):  # the setting is local to each thread
        return jax.block_until_ready(function(state))


def _within_bounds(history: list[list[Any]]) -> tuple[Draws, Draws]:
    """Each chain less its draws beyond the priors' bounds, cut to the shortest."""
    chains = [jax.tree.map(lambda *parts: np.concatenate(parts), *calls) for calls in history]
    count = min(inside.sum() for _, inside, _ in chains)
    kept = [
        jax.tree.map(lambda x, inside=inside: x[inside][:count], (values, stats)) for values, inside, stats in chains
    ]
    return jax.tree.map(lambda *parts: np.stack(parts), *kept)
