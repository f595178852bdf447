"""The star behind the coronagraph, as a model that any loss and optax optimiser can fit."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffhci.core.errors import unknown_name
from diffhci.core.frames import Frames
from diffhci.optics.coronagraph import Coronagraph, LyotField
from diffhci.scene.nominal import optics_for

OPD_UNIT_M = 30e-9
POINTING_UNIT_MAS = 10.0
RESPONSE_UNIT = 0.03
STELLAR_SLOPE = -2.0  # Rayleigh-Jeans, in F_nu

PARAMETERS = (
    "opd_before", "opd_after", "pixel_response", "pointing", "position", "flux", "colour", "background",
)  # fmt: skip
_PER_FRAME = ("pointing", "position", "flux", "colour", "background", "star_xy", "star_counts", "sky_unit")


class PSFModel(eqx.Module):
    """Starlight in a stack of frames. Every parameter starts at zero and is scaled to order one.

    Attributes:
        opd_before: Change of the wavefront before the mask, in 30 nm, on the pupil grid.
        opd_after: Change of the wavefront after it, in 30 nm, on the Lyot stop's grid.
        pixel_response: Each pixel's gain less one, in 3%.
        pointing: The star's (x, y) offset from the mask's centre, in 10 mas.
        position: The (x, y) offset of the star's image from ``star_xy``, in pixels.
        flux: Logarithm of the star's flux over ``star_counts``. It is not stellar photometry.
        colour: Spectral index of F_nu, less that of a Rayleigh-Jeans tail.
        background: A uniform level, in ``sky_unit``.
    """

    opd_before: Float[Array, "pupil pupil"]
    opd_after: Float[Array, "lyot_y lyot_x"]
    pixel_response: Float[Array, "y x"]
    pointing: Float[Array, "frame 2"]
    position: Float[Array, "frame 2"]
    flux: Float[Array, " frame"]
    colour: Float[Array, " frame"]
    background: Float[Array, " frame"]
    star_xy: Float[Array, "frame 2"]
    star_counts: Float[Array, " frame"]
    sky_unit: Float[Array, " frame"]
    optics: Coronagraph

    @classmethod
    def nominal(cls, optics: Coronagraph, star_xy: Any, star_counts: Any, sky_unit: Any = 1.0) -> Self:
        """``star_counts`` is the sum of the pixels that the star would give with no mask."""
        count = len(star_xy)
        shapes = [optics.pupil.shape, optics.lyot_stop.shape, optics.detector.shape, (count, 2), (count, 2)]
        leaves: list[Any] = [np.zeros(shape) for shape in (*shapes, count, count, count)]
        leaves += [np.asarray(star_xy, float), np.zeros(count) + star_counts, np.zeros(count) + sky_unit]
        return cls(*jax.device_put([*leaves, optics]))

    @classmethod
    def from_frames(cls, frames: Frames) -> Self:
        """The nominal instrument, with the star's flux and the background matched to each frame."""
        return cls.nominal(optics_for(frames), frames.star_xy[:1], 1.0).matched_to(frames)

    def matched_to(self, frames: Frames) -> Self:
        """This wavefront and pixel response, with fresh per-frame parameters for other frames."""
        shared = {name: getattr(self, name) for name in PARAMETERS if name not in _PER_FRAME}
        fresh = self.nominal(self.optics, frames.star_xy, 1.0).replace(**shared)
        levels = []
        for pattern, image, good in zip(np.asarray(render(fresh)), frames.data, frames.good, strict=True):
            # Medians of the bright and the faint pixels, which hot pixels and planets barely move.
            faint, bright = (
                good & side for side in (pattern < np.median(pattern), pattern > np.quantile(pattern, 0.9))
            )
            counts = np.median(
                (image[bright] - np.median(image[faint])) / (pattern[bright] - np.median(pattern[faint]))
            )
            sky_unit = counts * np.median(pattern[faint])
            levels.append((counts, sky_unit, np.median(image[faint]) / sky_unit - 1))
        counts, sky_unit, background = jax.device_put(list(np.array(levels, float).T))
        return fresh.replace(star_counts=counts, sky_unit=sky_unit, background=background)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def partition(self, *names: str) -> tuple[Self, Self]:
        """The named parameters, and the rest. ``equinox.combine`` joins them again."""
        for name in names:
            if name not in PARAMETERS:
                raise unknown_name("parameter", name, PARAMETERS)
        return eqx.partition(self, jax.tree.map(lambda _: False, self).replace(**dict.fromkeys(names, True)))

    def log_prior(self) -> Float[Array, ""]:
        """A unit Gaussian on every parameter, up to a constant."""
        return -0.5 * jnp.sum(jnp.stack([jnp.sum(getattr(self, name) ** 2) for name in PARAMETERS]))

    @property
    def gain(self) -> Float[Array, "y x"]:
        return 1 + RESPONSE_UNIT * self.pixel_response

    def lyot_fields(self) -> Array:
        """Each frame's field before the Lyot stop. It depends on ``opd_before`` and ``pointing`` alone."""
        return jax.lax.map(self._lyot_field, self.pointing)

    def __call__(self, lyot_fields: Array | None = None) -> Float[Array, "frame y x"]:
        """The frames. Pass :meth:`lyot_fields` to skip the mask while nothing before it moves."""

        def frame(inputs: tuple[Any, ...]) -> Array:
            field, pointing, star_xy, colour = inputs
            mask_xy = star_xy - POINTING_UNIT_MAS * pointing / jnp.array(self.optics.detector.pixel_scale_mas)
            field = self._lyot_field(pointing) if field is None else field
            return self.optics.image(field, mask_xy, OPD_UNIT_M * self.opd_after, STELLAR_SLOPE + colour)

        images = jax.lax.map(frame, (lyot_fields, self.pointing, self.star_xy + self.position, self.colour))
        counts = self.star_counts * jnp.exp(self.flux) / self.optics.throughput
        return self.gain * counts[:, None, None] * images + (self.sky_unit * self.background)[:, None, None]

    def _lyot_field(self, pointing: Array) -> LyotField:
        return self.optics.lyot_field(POINTING_UNIT_MAS * pointing, OPD_UNIT_M * self.opd_before)


@eqx.filter_jit
def render(model: PSFModel) -> Array:
    return model()
