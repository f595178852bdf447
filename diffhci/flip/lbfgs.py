"""L-BFGS with the line search on the host, for losses that are summed frame by frame."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import optax

from diffhci.core.progress import track

_LBFGS = optax.scale_by_lbfgs(memory_size=20)
_start, _direction = jax.jit(_LBFGS.init), jax.jit(_LBFGS.update)
_SUFFICIENT, _HALVINGS = 1e-4, 12


@dataclasses.dataclass(frozen=True)
class Minimum:
    point: np.ndarray
    loss: float
    steps: int


def minimise(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int, steps: int, tolerance: float, name: str
) -> Minimum:
    """Descend from zero, until ten steps together gain less than ``tolerance``. ``loss`` also gives its gradient."""
    point = np.zeros(size, np.float32)
    (value, gradient), state = loss(point), _start(point)
    history = [value]
    for _ in track(range(steps), name):
        uphill, state = _direction(gradient, state, point)
        step = -np.asarray(uphill)
        if not gradient @ step < 0:  # the loss curved downwards, which the stored steps cannot describe
            state = _start(point)
            continue
        for length in 0.5 ** np.arange(_HALVINGS, dtype=np.float32):
            trial, slope = loss(point + length * step)
            if trial <= value + _SUFFICIENT * length * (gradient @ step):
                point, value, gradient = point + length * step, trial, slope
                break
        else:
            break
        history.append(value)
        if len(history) > 10 and history[-11] - value < tolerance:
            break
    return Minimum(point, value, len(history) - 1)
