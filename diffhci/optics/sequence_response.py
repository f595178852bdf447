"""A point source's image in a long sequence, as a small stamp of each frame's own PSF."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffhci.core import derotation
from diffhci.core.device import added_in_order, each, namespace
from diffhci.core.frames import Frames
from diffhci.core.sky import SkyGrid
from diffhci.optics.bank import TemplateBank
from diffhci.optics.response import AbstractResponse, MeasuredResponse


class SequenceResponse(AbstractResponse):
    """Image a source with a PSF that may change from frame to frame, behind a mask that dims it near the star.

    Attributes:
        mean: The response to the mean PSF with no mask, which gives the FWHM and a single frame's :meth:`image`.
        psfs: A centred source of unit flux, for each frame or for all.
        transmission: Separations in mas, and the share of a source that the mask passes there.
    """

    mean: MeasuredResponse
    psfs: Float[Any, "psf side side"]
    transmission: Float[Any, "2 point"]
    unit: str = eqx.field(static=True)
    fwhm_mas: float = eqx.field(static=True)
    inner_mas: float = eqx.field(static=True)

    def __init__(
        self, mean: MeasuredResponse, psfs: Any, transmission: Any = ((0.0, 1.0), (1.0, 1.0)), inner_mas: float = 0.0
    ) -> None:
        self.mean, self.psfs, self.transmission = mean, psfs, namespace(transmission).asarray(transmission)
        self.unit, self.fwhm_mas, self.inner_mas = mean.unit, mean.fwhm_mas, max(inner_mas, mean.inner_mas)

    def image(self, xy: Float[Array, "2"], star_xy: Float[Array, "2"]) -> Float[Array, "y x"]:
        return self.mean.image(xy, star_xy)

    def bank(self) -> TemplateBank:
        return self.mean.bank()

    def with_psfs(self, psfs: Float[Any, "psf side side"]) -> Self:
        """Return the response of other PSFs behind the same mask."""
        return type(self)(self.mean, psfs, self.transmission, self.inner_mas)

    def of_frames(self, rows: slice) -> Self:
        """Return the response of some of the frames."""
        return self if len(self.psfs) == 1 else self.with_psfs(self.psfs[rows])

    def scaled(self, gains: Float[Any, " #frame"]) -> Self:
        """Return the response with each frame's PSF multiplied by a gain."""
        return self.with_psfs(self.psfs * np.reshape(gains, (-1, 1, 1)))

    def passed(self, offsets_mas: Float[Any, "*source 2"]) -> Float[Any, "*source"]:
        """Return the share of a source that the mask passes at each offset."""
        xp = namespace(self, offsets_mas)
        return xp.interp(xp.sqrt(xp.sum(offsets_mas**2, axis=-1) + 1e-12), *self.transmission)  # finite slope at zero

    def render(self, frames: Frames, offsets_mas: Any, fluxes: Any) -> Float[Any, "frame y x"]:
        light, placements = jnp.zeros(frames.data.shape, np.float32), derotation.placement(frames)
        for offset_mas, flux in zip(offsets_mas, fluxes, strict=True):
            light = self.added_to(light, placements, jnp.reshape(offset_mas, (-1, 1, 2)), jnp.reshape(flux, (-1, 1)))
        return light

    def render_image(self, frames: Frames, image: Float[Any, "y x"], grid: SkyGrid) -> Float[Array, "frame y x"]:
        placements = derotation.placement(frames)
        shares = np.float32(grid.pixel_scale_mas**-2 / abs(np.linalg.det(placements[:, :2])))[:, None, None]
        passed = jnp.asarray(image, "f4") * self.passed(grid.offsets_mas()).astype("f4")
        turned = derotation.on_frames(passed, grid.pixel_scale_mas, placements, frames.shape)
        return shares * derotation.blurred(turned, self.psfs.astype("f4"))

    def added_to(
        self, cube: Float[Any, "frame y x"], placements: derotation.Placement,
        offsets_mas: Float[Any, "#frame source 2"], fluxes: Float[Any, "#frame source"], usable: Any = True,
    ) -> Array:  # fmt: skip
        """Return frames with sources added to their ``usable`` pixels, and zero in the others."""
        xp, count = namespace(self, offsets_mas, fluxes), offsets_mas.shape[1]
        spare = (0, (1 << (count - 1).bit_length()) - count)  # a power of two leaves few shapes to compile
        dimmed = xp.pad(fluxes * self.passed(offsets_mas), ((0, 0), spare)).astype(np.float32)
        offsets_mas = xp.pad(offsets_mas, ((0, 0), spare, (0, 0))).astype(np.float32)
        return _with_stamps(cube, placements, self.psfs, usable, offsets_mas, dimmed)


@jax.jit
def _with_stamps(cube: Array, placements: Array, psfs: Array, usable: Any, offsets_mas: Array, fluxes: Array) -> Array:
    side = psfs.shape[1]
    splines, steps = jax.vmap(derotation.coefficients)(psfs.astype(cube.dtype)), jnp.arange(side + 1)

    def one_frame(row: tuple[Array, Array, Array]) -> Array:
        image, placement, index = row
        spline, at_mas, flux = (own[index % len(own)] for own in (splines, offsets_mas, fluxes))
        x, y = (place[:, None, None] - side // 2 for place in derotation.placed(placement, at_mas))
        columns, rows = jnp.floor(x) + steps, jnp.floor(y) + steps[:, None]
        stamps = flux[:, None, None] * derotation.spline_at(spline, *jnp.broadcast_arrays(columns - x, rows - y))
        return usable * added_in_order(image, (rows.astype(int), columns.astype(int)), stamps)

    return each(one_frame, (cube, placements, jnp.arange(len(cube))))
