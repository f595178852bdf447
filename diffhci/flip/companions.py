"""Sources in the reference frames, which show in the science frames as dark ones fixed on the detector."""

import numpy as np
from scipy import ndimage

from diffhci.core.gaussian import StackNoise
from diffhci.core.radial import radial_scatter
from diffhci.core.sky import offset_from_pixel
from diffhci.detection.field import Field

MAX_COMPANIONS = 24
_FOUND_SNR = 5.0
_STEP_PX = 0.5


def find_companions(field: Field, noise: StackNoise, residuals: np.ndarray, known_px: np.ndarray) -> np.ndarray:
    """The (x, y) offsets from the star of the darkest new peaks, unless a bright one could have caused them."""
    frames, count = field.frames, len(field.frames)
    star_xy = frames.star_xy.mean(axis=0)
    weighted = noise.solve(residuals)[:count].sum(axis=0).reshape(frames.shape)
    weights = noise.precision[:count, :count].sum(axis=(0, 1)).reshape(frames.shape)
    b, a = (
        field.correlator(bank)(image, star_xy)
        for image, bank in ((weighted, field.bank), (weights, field.squared_bank))
    )
    snr = np.where(frames.separations_mas() > field.response.inner_mas, b / np.sqrt(np.maximum(a, 1e-9 * a.max())), 0)
    standing_out = snr / radial_scatter(snr, frames.separations_mas(), 1.5 * field.response.fwhm_mas)
    lowest = snr == ndimage.minimum_filter(snr, 3)
    rows, columns = np.nonzero(lowest & (standing_out < -_FOUND_SNR) & (snr < min(0.7 * snr.min(), -snr.max())))
    found_px = np.array([_refined(snr, x, y) for x, y in zip(columns, rows, strict=True)]).reshape(-1, 2) - star_xy
    distances = np.linalg.norm(found_px[:, None] - known_px, axis=-1)
    return found_px[np.all(distances > field.fwhm_px / 2, axis=1)]


def companion_modes(field: Field, places_px: np.ndarray, starlight: np.ndarray) -> np.ndarray:
    """Each source's image, with its slopes and curvatures, in units as bright as the brightest speckle."""
    frame, modes = field.frames[0], []
    steps = _STEP_PX * np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1)])
    alone = Field(frame, field.response, high_pass=False)
    for place_px in places_px:
        offsets_mas = offset_from_pixel(place_px + steps, 0, np.array(frame.pixel_scale_mas), frame.angle_deg[0])
        images = np.array([alone.planets(offset_mas[None], np.ones(1))[0] for offset_mas in offsets_mas], float)
        modes.append(images * starlight.max() / images.max())
    return np.concatenate(modes)


def _refined(image: np.ndarray, x: int, y: int) -> np.ndarray:
    """The vertex of a parabola along each axis."""
    patch = np.pad(image, 1, mode="reflect")[y : y + 3, x : x + 3]
    lines = np.array([patch[1], patch[:, 1]])
    return np.array([x, y]) + (lines[:, 0] - lines[:, 2]) / (2 * np.maximum(lines @ [1, -2, 1], 1e-30))
