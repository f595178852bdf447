"""KLIP: projecting out the principal components of the references (Soummer et al. 2012, ApJL 755, L28).

One decomposition serves every rank. Its derivative is KLIP-FM (Pueyo 2016, ApJ 824, 117), and as the filter's
template that gives the forward-model matched filter (Ruffio et al. 2017, ApJ 842, 14).
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffhci.core.errors import InputError
from diffhci.detection.sequence import Cube
from diffhci.detection.statistic import AbstractSubtraction
from diffhci.speckles.references import Choice, Protection
from diffhci.speckles.zones import Zones

_matmul = functools.partial(jnp.matmul, precision="highest")
_RESOLVED = 2e-6  # of the largest eigenvalue, in single precision


def ranks(lowest: int, highest: int, chosen: int | None, limit: int) -> list[int]:
    """Those to try, or the one that was asked for."""
    if chosen is None:
        return sorted({lowest, *np.geomspace(1, max(highest, 1), 8).round().astype(int).clip(max=highest).tolist()})
    if not lowest <= chosen <= limit:
        raise InputError(f"A rank of {chosen} was asked for, but these frames allow {lowest} to {limit}.")
    return [chosen]


class Klip(AbstractSubtraction):
    """Rank 0 subtracts the references' mean. ``sources[zone, zone]`` marks those that give each zone its modes."""

    def __init__(
        self, zones: Zones, protection: Protection, rank: int | None = None, *, forward_modelled: bool = False,
        sources: np.ndarray | None = None,
    ) -> None:  # fmt: skip
        self._zones, self._choice, self.forward_modelled = zones, Choice.of(zones, protection), forward_modelled
        self._sources, most = sources, int(self._choice.counts.max())
        # A frame that is among its own references is fitted exactly by all their modes.
        own = protection.fwhm == 0 and protection.diversity != {"rdi"}
        highest = (most - 1) // 2 if own else most - 1
        self.strengths = ranks(0, min(max(highest, 0), 100), rank, max(most - 1 - own, 0))
        self.settings = {"zones": len(zones), "protection_fwhm": protection.fwhm}

    def __call__(self, cube: Cube) -> Callable[..., Cube]:
        parts = _decomposed(self._zones.grams(cube), self._choice, self._sources)
        return lambda rank, out=None: self._zones.subtract(cube, _mixing(*parts, self._choice, rank), out)


@jax.jit
def _decomposed(grams: Array, choice: Choice, sources: Array | None) -> tuple[Array, ...]:
    gram, cross = choice.normal_equations(
        grams if sources is None else jnp.tensordot(sources, grams, 1, precision="highest")
    )
    return gram, cross, *jnp.linalg.eigh(jax.lax.stop_gradient(gram), symmetrize_input=False)


@jax.jit
def _mixing(gram: Array, cross: Array, values: Array, vectors: Array, choice: Choice, rank: Array) -> Array:
    kept = (jnp.arange(values.shape[-1])[::-1] < rank) & (values > _RESOLVED * values[..., -1:])
    return choice.mixing(truncated_solve(gram, cross, values, vectors, kept.astype(values.dtype)))


@jax.custom_jvp
def truncated_solve(
    gram: Float[Array, "*b n n"], cross: Float[Array, "*b m n"], values: Array, vectors: Array, kept: Array
) -> Float[Array, "*b m n"]:
    """``cross`` times the inverse of ``gram`` on the eigenvectors marked 1 in ``kept``.

    The derivative is that of the whole subspace, so equal eigenvalues among the kept or the dropped are harmless.
    """
    return _matmul(_matmul(cross, vectors) * (kept / jnp.where(kept > 0, values, 1))[..., None, :], vectors.mT)


@truncated_solve.defjvp
def _derivative(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    _, cross, values, vectors, kept = primals
    inverse = kept / jnp.where(kept > 0, values, 1)
    row, column = inverse[..., :, None], inverse[..., None, :]
    gaps = jnp.maximum(abs(values[..., :, None] - values[..., None, :]), _RESOLVED * values[..., -1:, None] + 1e-30)
    coupling = jnp.where((row > 0) & (column > 0), -row * column, (row + column) / gaps)
    turned = coupling * _matmul(_matmul(vectors.mT, tangents[0]), vectors)
    change = _matmul(_matmul(cross, vectors), turned) + _matmul(tangents[1], vectors) * column
    return truncated_solve(*primals), _matmul(change, vectors.mT)
