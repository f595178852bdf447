"""All the epochs of imaging as one term: maps, pixels and non-detections."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float

from diffhci.core.censors import AbstractCensor
from diffhci.core.likelihood_map import Alignment, LikelihoodMap, map_log_likelihood
from diffhci.core.limits import AbstractLimits
from diffhci.core.sky import SkyGrid
from diffhci.core.spline import SkySurface
from diffhci.inference.patches import Patches


class Images(eqx.Module):
    """The epochs are the maps and then the limits.

    Attributes:
        ties: The errors of each map's star position, north and scale.
        uncertain: Which of the four terms of each map's :class:`Alignment` are sampled, as flat indices.
        patches: By their index, the maps whose pixels take their place.
    """

    dates_mjd: Float[Any, " epoch"]
    surfaces: SkySurface | None
    overlaps: SkySurface | None
    ties: Float[Any, "map 3"]
    uncertain: tuple[int, ...] = eqx.field(static=True)
    censors: tuple[AbstractCensor, ...]
    patches: Mapping[int, Patches] = eqx.field(default_factory=dict)

    @classmethod
    def of(cls, maps: Sequence[LikelihoodMap], limits: Sequence[AbstractLimits], *, crowded: bool) -> Self:
        """``crowded`` is whether there are several planets, whose images may overlap."""
        ties = np.reshape([[m.alignment.star_mas, m.alignment.north_deg, m.alignment.scale] for m in maps], (-1, 3))
        return cls(
            dates_mjd=np.array([epoch.date() for epoch in (*maps, *limits)]),
            surfaces=SkySurface.stack([m.surface for m in maps], [m.grid for m in maps]) if maps else None,
            overlaps=_overlaps(maps) if maps and crowded else None,
            ties=ties,
            uncertain=tuple(np.flatnonzero(ties[:, [0, 0, 1, 2]]).tolist()),
            censors=tuple(limit.censor for limit in limits),
        )

    def observe(self, offsets_mas: Sequence[Float[Array, "epoch 2"]], fluxes: Sequence[Float[Array, " epoch"]]) -> None:
        """Add the likelihood of these planets to a NumPyro model, and sample the maps' alignments."""
        count, errors = len(self.ties), jnp.zeros(4 * len(self.ties))
        if self.uncertain:
            deviates = numpyro.sample("_alignment", dist.Normal(jnp.zeros(len(self.uncertain))).to_event(1))
            errors = errors.at[np.array(self.uncertain)].set(deviates)
        errors = errors.reshape(count, 4)

        def epoch(k: Any) -> tuple[list[Array], list[Array]]:
            return [track[k] for track in offsets_mas], [flux[k] for flux in fluxes]

        def on_map(surface: Any, overlap: Any, tie: Any, errors: Any, offsets_mas: Any, fluxes: Any) -> Array:
            if self.uncertain:
                offsets_mas = [Alignment(*tie).apply(offset_mas, errors) for offset_mas in offsets_mas]
            return map_log_likelihood(surface, overlap, offsets_mas, fluxes)

        if len(self.patches) < count:
            each = jax.vmap(on_map)(self.surfaces, self.overlaps, self.ties, errors, *epoch(slice(count)))
            numpyro.factor("maps", jnp.sum(each * ~np.isin(np.arange(count), list(self.patches))))
        for k, patches in self.patches.items():
            numpyro.factor(f"pixels_{k}", patches.at(*epoch(k), errors[k]))
        for k, censor in enumerate(self.censors, count):
            numpyro.factor(f"limits_{k}", sum(map(censor.log_prob_missed, *epoch(k))))


def _overlaps(maps: Sequence[LikelihoodMap]) -> SkySurface:
    grids = [SkyGrid.round_centre(m.overlap_stamp.shape, m.grid.pixel_scale_mas) for m in maps]
    return SkySurface.stack([m.overlap for m in maps], grids)
