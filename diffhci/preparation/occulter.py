"""The edge of an occulting spot, from its shadow in the halo."""

import numpy as np
from scipy import ndimage

from diffhci.core.radial import robust_scatter
from diffhci.core.sky import pixel_positions, room_px

_WIDEST_FWHM = 12.0  # a wider dark region is that of adaptive optics, in which planets are not dimmed
_SHADOW = 0.1  # a vortex's hole, or a dark region of adaptive optics, leaves more of the halo's brightest ring


def occulter_radius_px(image: np.ndarray, usable: np.ndarray, star_xy: np.ndarray, fwhm_px: float) -> float | None:
    """Return the radius at which the halo of a typical frame rises out of a shadow, or None if it has none.

    With no spot, a halo is brightest at the star. With one, its brightest ring lies just outside the spot.
    """
    radii_px = np.linalg.norm(pixel_positions(image.shape) - star_xy, axis=-1)
    edge_px = room_px(star_xy, image.shape)
    inside = usable & (radii_px < min((_WIDEST_FWHM + 3) * fwhm_px, edge_px))
    values, radii = image[inside], radii_px[inside]
    rings = np.unique(ring := np.round(radii).astype(int))
    if not np.any(rings > 1.5 * fwhm_px):
        return None
    profile = np.asarray(ndimage.median(values, ring, rings))
    peak = np.argmax(np.where(rings > 1.5 * fwhm_px, profile, -np.inf))  # the star may show through the spot
    dark = np.flatnonzero(profile[:peak] < profile[peak] / 2)
    if not len(dark) or not profile[peak] > robust_scatter(values[ring == rings[peak]] - profile[peak]):
        return None
    radius_px = rings[dark[-1]] + 0.5
    shaded = np.median(values[radii < radius_px]) < _SHADOW * profile[peak]
    return float(radius_px) if shaded and 1.5 * fwhm_px < radius_px < min(_WIDEST_FWHM * fwhm_px, edge_px / 2) else None
