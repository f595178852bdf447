"""Draws with the mirror mode folded and each angle unwrapped, as summaries and diagnostics need."""

from collections.abc import Iterable, Mapping

import numpy as np

from diffhci.inference.priors import TURNS, site


def folded(draws: Mapping[str, np.ndarray], orbit_names: Iterable[str]) -> dict[str, np.ndarray]:
    """Each orbit's node within 90 degrees of one centre, and each angle within half a turn of its mean."""
    result = dict(draws)
    for name in orbit_names:
        node, argument = site(name, "pan_deg"), site(name, "aop_deg")
        centre = _circular_mean(draws[node], 180)
        if np.mean(np.cos(np.radians(draws[node] - centre))) < -0.2:  # a prior or data prefer the other image
            centre += 180
        flip = 180 * np.round((centre - draws[node]) / 180)
        result[node], result[argument] = draws[node] + flip, draws[argument] + flip
        for element in ("aop_deg", "tau"):
            values, period = result[site(name, element)], TURNS[element]
            result[site(name, element)] = values + period * np.round((_circular_mean(values, period) - values) / period)
    return result


def _circular_mean(values: np.ndarray, period: float) -> float:
    return float(np.angle(np.mean(np.exp(2j * np.pi * values / period))) * period / (2 * np.pi) % period)
