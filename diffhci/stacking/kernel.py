"""The scan: millions of trial orbits in constant memory, in single precision."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffhci.core.sky import pixel_from_offset
from diffhci.orbits.orbit import Orbit, period_days, plane_position, sky_axes
from diffhci.stacking.score import Stack, squared_score
from diffhci.stacking.space import OrbitSpace

SHAPES, ORIENTATIONS = 64, 1024
CHUNK = SHAPES * ORIENTATIONS
TOP = 128


def score_chunk(stack: Stack, orbits: Orbit, turns_deg: Float[Array, " epoch"]) -> Float[Array, "shape orientation"]:
    """Squared scores of every shape in every orientation, read from the nearest pixel.

    Kepler's equation is solved once per shape and epoch. A position is then linear in the orientation's
    two axes, which costs two multiplications and one lookup per sample.
    """
    phase = stack.days[:, None] / period_days(orbits.sma_au, orbits.mtot_msun) - orbits.tau
    size_mas = orbits.sma_au * orbits.parallax_mas
    x, y = ((size_mas * part).astype(jnp.float32) for part in plane_position(2 * jnp.pi * phase, orbits.ecc))
    axes = jnp.stack(sky_axes(orbits.inc_deg, orbits.aop_deg, orbits.pan_deg))
    steps = jnp.stack(
        [pixel_from_offset(axes, 0, t.pixel_scale_mas, turn) for t, turn in zip(stack.tables, turns_deg, strict=True)]
    )
    # The barrier keeps the compiler from repeating the trigonometry for every sample.
    x, y, steps = jax.lax.optimization_barrier((x, y, jnp.moveaxis(steps, -1, 1).astype(jnp.float32)))
    found = []
    for k, table in enumerate(stack.tables):
        column, row = (
            jnp.clip(table.star_xy[axis] + 0.5 + x[k, :, None] * along[0] + y[k, :, None] * along[1], 0, count - 1)
            for axis, (along, count) in enumerate(zip(steps[k], table.values.shape[::-1], strict=True))
        )
        # This one lets the arithmetic run on vector units, which it cannot when fused with the lookup.
        index = jax.lax.optimization_barrier(row.astype(jnp.int32) * table.values.shape[1] + column.astype(jnp.int32))
        found.append(table.values.ravel().at[index].get(mode="promise_in_bounds", wrap_negative_indices=False))
    return squared_score([value.real for value in found], [value.imag for value in found], stack.groups)


@jax.jit
def scan(
    best: tuple[Array, Orbit], stack: Stack, space: OrbitSpace, key: Array, span: Array, turns_deg: Array
) -> tuple[Array, Orbit]:
    """The top list, after the chunks numbered ``span[0]`` up to ``span[1]``.

    Each shape offers its best orientation. ``turns_deg`` turns each epoch's map, for null searches.
    """

    def chunk(index: Array, best: tuple[Array, Orbit]) -> tuple[Array, Orbit]:
        orbits = space.draw(jax.random.fold_in(key, index), SHAPES, ORIENTATIONS)
        scores, winner = _best_in_each_row(score_chunk(stack, orbits, turns_deg))
        offered = (scores, jax.tree.map(lambda element: element if element.size == SHAPES else element[winner], orbits))
        merged = jax.tree.map(lambda old, new: jnp.concatenate([old, new.astype(old.dtype)]), best, offered)
        kept = jax.lax.top_k(merged[0], TOP)[1]
        return jax.tree.map(lambda column: column[kept], merged)

    return jax.lax.fori_loop(span[0], span[1], chunk, best)


def _best_in_each_row(scores: Float[Array, "shape orientation"]) -> tuple[Array, Array]:
    """Maximum and argmax in one integer reduction, several times faster than ``argmax``.

    Non-negative floats sort as their bits do, so the column can ride in the last bits of the score.
    """
    tagged = (scores.view(jnp.int32) & -ORIENTATIONS) | jnp.arange(ORIENTATIONS, dtype=jnp.int32)
    best = jax.lax.optimization_barrier(tagged).max(axis=1)
    return best.view(jnp.float32), best & (ORIENTATIONS - 1)


def empty_top_list() -> tuple[Array, Orbit]:
    return jnp.full(TOP, -1, jnp.float32), Orbit(*(jnp.ones(TOP, jnp.float32) for _ in range(8)))
