"""NMF: the frames as positive mixtures of positive components (Ren et al. 2018, ApJ 852, 104).

Each pixel is taken above its least value, and over the noise at its separation. Both factors are found by
hierarchical alternating least squares.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from diffhci.core.checks import check_count
from diffhci.detection.sequence import AdiSequence, Cube, traced
from diffhci.detection.statistic import AbstractSubtraction
from diffhci.speckles.each_channel import each_channel
from diffhci.speckles.keywords import RankKeywords
from diffhci.speckles.pca import ranks
from diffhci.speckles.sequence_method import AbstractSubtractionMethod, Variant

_matmul = functools.partial(jnp.matmul, precision="highest")
_ROUNDS, _MOST_RANK = 40, 24  # they bound the time of the multiplicative updates


@dataclasses.dataclass(frozen=True, kw_only=True)
class NMF(RankKeywords[int], AbstractSubtractionMethod):
    """Subtract a non-negative matrix factorisation of the frames (``nmf``; Ren et al. 2018).

    The components are those of the reference stars, or else of a sequence of five frames or more with field rotation.
    Each channel is reduced by itself. It takes up to 2**27 values.

    Attributes:
        rank: The number of components, from 1. By default injected planets choose it, up to 24.

    Examples:
        >>> result = dh.reduce(visit, method=dh.NMF(rank=3))
    """

    def __post_init__(self) -> None:
        check_count(0, rank=self.rank)

    def variants(self, sequence: AdiSequence) -> list[Variant]:
        """Return the one variant, which factorises each channel by itself."""
        if sequence.references is None:
            self.need_turning(sequence)
        self.need_small(sequence)
        return [each_channel(functools.partial(NmfSubtraction, rank=self.rank))]


class NmfSubtraction(AbstractSubtraction):
    """NMF's subtraction, with the references' components if there are any, and otherwise the sequence's own."""

    smooth = False

    def __init__(self, sequence: AdiSequence, rank: int | None = None) -> None:
        self._others, self._weights = sequence.references, sequence.usable[0] / sequence.speckle_noise
        count = len(sequence.frames) - 2 if self._others is None else len(self._others)
        self.strengths, self.settings = ranks(1, min(max(count // 2, 1), _MOST_RANK), rank, count)[::-2][::-1], {}

    def __call__(self, cube: Cube) -> Callable[..., Cube]:
        def residual(rank: int, out: Cube | None = None) -> Cube:
            left = _residual(cube, self._others, self._weights, rank)
            return left if traced(left) else np.asarray(left)

        return residual


@jax.jit(static_argnames="rank")
def _residual(cube: Cube, others: Cube | None, weights: Array, rank: int) -> Array:
    """Factorise the library, and subtract from each frame its best non-negative mixture of the components."""
    floor = (cube if others is None else others).min(axis=0)
    rows = ((cube - floor) * weights).reshape(len(cube), -1)
    library = rows if others is None else ((others - floor) * weights).reshape(len(others), -1)
    # They start as the means of runs of frames, so that a small change of the data changes them little.
    runs = (np.arange(len(library)) * rank // len(library) == np.arange(rank)[:, None]).astype(np.float32)

    def improve(_: int, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        amounts = _swept(factors[0], _matmul(factors[1], factors[1].T), _matmul(factors[1], library.T), 3)
        return amounts, _swept(factors[1], _matmul(amounts, amounts.T), _matmul(amounts, library), 1)

    components = jax.lax.fori_loop(0, _ROUNDS, improve, (runs, _matmul(runs / runs.sum(1, keepdims=True), library)))[1]
    amounts = _swept(jnp.zeros((rank, len(rows))), _matmul(components, components.T), _matmul(components, rows.T), 200)
    return (rows - _matmul(amounts.T, components)).reshape(cube.shape) / jnp.where(weights > 0, weights, jnp.inf)


def _swept(factor: Array, gram: Array, cross: Array, sweeps: int) -> Array:
    """Update a factor by alternating least squares: each row in turn takes its best non-negative values."""

    def update(step: int, factor: Array) -> Array:
        k = step % len(factor)
        return factor.at[k].set(
            jnp.maximum(factor[k] + (cross[k] - _matmul(gram[k], factor)) / (gram[k, k] + 1e-12), 0)
        )

    return jax.lax.fori_loop(0, sweeps * len(factor), update, factor)
