"""The maps in polar form, laid out so that all the nodes of a row are read from consecutive addresses.

Turning an orbit about the star changes only its position angles, and by the same amount in every epoch.
A table therefore holds lines of ``n_angles`` samples, evenly spaced round a ring, and written twice over so
that a line may start anywhere. A ring has several lines, each a little further on, which together sample it
as finely as the rings are spaced. The last ring is empty.
"""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from diffhci.core.sky import offset_from_polar
from diffhci.core.spline import SkySurface
from diffhci.stacking.score import Score
from diffhci.stacking.stack import Stack

POOL = 4
"""The number of neighbouring nodes that one pooled value bounds."""

_BATCH = 2**14


def spacing_fwhm(mismatch: float) -> float:
    return min(max(math.sqrt(0.25 * mismatch), 1 / 10), 1 / 3)


def pixel_mismatch(mismatch: float) -> float:
    """The mean mismatch of reading the nearest sample, in tables made for this mismatch in all."""
    return 2 * math.log(2) * spacing_fwhm(mismatch) ** 2 / 6


class Planes(eqx.Module):
    """``b`` and ``a`` for each map with a shared flux, and ``c`` summed over the channels of each epoch."""

    b: tuple[Array, ...]
    a: tuple[Array, ...]
    c: tuple[Array, ...]


class Tables(eqx.Module):
    """``exact`` planes, and ``pooled`` ones that bound the score from above, if they were asked for.

    Attributes:
        first_line: Of each ring, and one more. All epochs share it, each with its own ``ring_mas``.
        linear: The epoch and flux group of each ``b`` and ``a``. ``free`` is the epoch of each ``c``.
    """

    exact: Planes
    pooled: Planes | None
    first_line: Int[Array, " ring"]
    ring_mas: Float[Array, " epoch"]
    last_ring: Int[Array, " epoch"]
    n_angles: int = eqx.field(static=True)
    linear: tuple[tuple[int, int], ...] = eqx.field(static=True)
    free: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, stack: Stack, n_angles: int, reach_mas: float, mismatch: float, *, pooled: bool) -> Self:
        score, epochs = stack.score, stack.epoch_of_map.tolist()
        ring_mas = stack.fwhm_mas * spacing_fwhm(mismatch)
        last_ring = np.ceil(np.minimum(stack.radius_mas, reach_mas) / ring_mas).astype(np.int32)
        lines = np.ceil(2 * np.pi * (np.arange(last_ring.max() + 1) + 0.5) / n_angles).astype(int)
        first_line = np.cumsum([0, *lines], dtype=np.int32)
        ring = np.repeat(np.arange(len(lines)), lines)
        ahead = (np.arange(len(ring)) - first_line[ring] + 0.5) / lines[ring]
        in_rings = offset_from_polar(ring[:, None] + 0.5, (np.arange(n_angles) + ahead[:, None]) * 360 / n_angles)
        in_rings = in_rings.astype(np.float32)
        b, a, c = [], [], {}
        for k, epoch in enumerate(epochs):
            values = _sample(stack, k, in_rings[: first_line[last_ring[epoch] + 1]] * np.float32(ring_mas[epoch]))
            values[:, first_line[last_ring[epoch]] :] = 0
            if k in score.linear:
                b.append(values[0].copy())
                a.append(values[1].copy())
            if k in score.free:
                c[epoch] = c.get(epoch, 0) + values[2]
        planes = Planes(tuple(b), tuple(a), tuple(c.values()))
        return cls(
            exact=jax.tree.map(lambda plane: jnp.asarray(np.tile(plane, 2).ravel()), planes),
            pooled=_pooled(planes, first_line) if pooled else None,
            first_line=jnp.asarray(first_line),
            ring_mas=jnp.asarray(ring_mas, jnp.float32),
            last_ring=jnp.asarray(last_ring),
            n_angles=n_angles,
            linear=tuple((epochs[k], score.groups[k]) for k in score.linear),
            free=tuple(c),
        )

    def rings(self, sep_mas: Float[Array, "epoch row"]) -> tuple[Array, Array, Array]:
        """The ring of each position, its first line and its number of lines."""
        ring = jnp.minimum((sep_mas / self.ring_mas[:, None]).astype(jnp.int32), self.last_ring[:, None])
        return ring, self.first_line[ring], self.first_line[ring + 1] - self.first_line[ring]

    def starts(self, rings: tuple[Array, Array, Array], pa_turns: Array) -> Int[Array, "epoch row"]:
        """Where in the exact planes each row begins, given its first node's position angles."""
        node, ahead = self._split(pa_turns)
        line = rings[1] + jnp.minimum((ahead * rings[2]).astype(jnp.int32), rings[2] - 1)
        return line * (2 * self.n_angles) + node

    def pooled_starts(self, rings: tuple[Array, Array, Array], pa_turns: Array) -> Int[Array, "epoch row"]:
        node = self._split(pa_turns)[0].astype(jnp.uint32)
        return (rings[0] * POOL + (node % POOL).astype(jnp.int32)) * (2 * self.n_pools) + (node // POOL).astype(
            jnp.int32
        )

    @property
    def n_pools(self) -> int:
        return -(-self.n_angles // POOL)

    def _split(self, pa_turns: Array) -> tuple[Array, Array]:
        steps = (pa_turns - jnp.floor(pa_turns)) * self.n_angles
        node = jnp.minimum(steps.astype(jnp.int32), self.n_angles - 1)
        return node, steps - node


def _pooled(planes: Planes, first_line: np.ndarray) -> Planes:
    """The extremes over all of a ring's lines and ``POOL`` nodes, in lines that hold every ``POOL``-th node."""

    def pool(plane: np.ndarray, extreme: np.ufunc) -> Array:
        by_ring = extreme.reduceat(plane, first_line[first_line < len(plane)])
        windows = extreme.reduce([np.roll(by_ring, -k, axis=1) for k in range(POOL)])
        nodes = np.arange(POOL)[:, None] + POOL * np.arange(2 * math.ceil(plane.shape[1] / POOL))
        return jnp.asarray(windows.take(nodes, axis=1, mode="wrap").ravel())

    return Planes(
        b=tuple(pool(plane, np.maximum) for plane in planes.b),
        a=tuple(pool(plane, np.minimum) for plane in planes.a),
        c=tuple(pool(plane, np.maximum) for plane in planes.c),
    )


def _sample(stack: Stack, k: int, offsets_mas: np.ndarray) -> np.ndarray:
    """``b``, ``a`` and ``c`` of one map, in batches of one shape."""
    flat = offsets_mas.reshape(-1, 2)
    batches = np.pad(flat, ((0, -len(flat) % _BATCH), (0, 0))).reshape(-1, _BATCH, 2)
    with jax.enable_x64(False):
        one = _one_map(stack, k)
        values = np.concatenate([_terms(stack.score, *one, batch) for batch in batches], axis=1)
    return values[:, : len(flat)].reshape(3, *offsets_mas.shape[:-1])


@jax.jit
def _one_map(stack: Stack, k: Array) -> tuple[SkySurface, Array]:
    return jax.tree.map(lambda field: field[k], (stack.surfaces, stack.score.shared))


@jax.jit
def _terms(score: Score, surface: SkySurface, shared: Array, offsets_mas: Array) -> Array:
    planes, coverage = jax.lax.optimization_barrier(jax.vmap(surface)(offsets_mas))
    return jnp.stack(score.terms(planes[:, 0], planes[:, 1], coverage, shared))
