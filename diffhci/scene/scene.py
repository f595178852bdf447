"""The whole forward model: starlight, speckles, planets and discs, in every frame."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.sky import SkyGrid
from diffhci.core.source import Source, flux_for, offsets_from_star
from diffhci.optics.response import AbstractResponse, OpticalResponse
from diffhci.scene.disc import Disc
from diffhci.scene.nominal import optics_for
from diffhci.scene.psf_model import PSFModel


def optical_response(frames: Frames) -> OpticalResponse:
    """Return the response to a point source, from the frames' instrument model."""
    optics = optics_for(frames)
    if frames.jy_per_count is None:
        raise InputError("The optical model needs calibrated frames, in MJy/sr.")
    return OpticalResponse(optics, frames.jy_per_count)


class Scene(eqx.Module):
    """The differentiable model ``gain * (star + planets + discs) + background + speckle_modes @ speckle_amounts``.

    Attributes:
        response: How planets are imaged.
        star: Starlight, background and pixel response; None leaves them out.
        speckle_modes: Images whose amounts change from frame to frame.
        discs: Rings of dust, each part of which has the PSF of its own position.
    """

    response: AbstractResponse
    planets: Sequence[Source] = ()
    star: PSFModel | None = None
    speckle_modes: Float[Array, "mode y x"] | None = None
    speckle_amounts: Float[Array, "frame mode"] | None = None
    discs: Sequence[Disc] = ()

    def __call__(self, frames: Frames) -> Float[Array, "frame y x"]:
        """Return noise-free pixels at the dates, rolls and star positions of ``frames``, whose data are not used."""
        fluxes = [flux_for(planet, frames.band, frames.epoch_mjd, self.response.unit) for planet in self.planets]
        offsets_mas = offsets_from_star(self.planets, frames.epoch_mjd)
        light = jnp.asarray(self.response.render(frames, offsets_mas, fluxes), float)
        for disc in self.discs:
            # Half a pixel is finer than any PSF that the frames sample. The grid reaches their corners.
            scale_mas = min(frames.pixel_scale_mas)
            grid = SkyGrid.centred(frames.separations_mas().max() + self.response.fwhm_mas, scale_mas / 2)
            light += self.response.render_image(frames, disc.image(grid), grid)
        if self.star is not None:
            light = self.star() + self.star.gain * light
        if self.speckle_modes is not None and self.speckle_amounts is not None:
            light += jnp.tensordot(self.speckle_amounts, self.speckle_modes, axes=1, precision="highest")
        return light
