"""The star's pixel in each frame and its error, from its halo, its core, satellite spots or an optical model."""

import contextlib

import numpy as np
from scipy import ndimage, optimize

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.progress import track
from diffhci.core.sky import pixel_positions, room_px
from diffhci.core.spline import resample
from diffhci.optics.instrument import Instrument
from diffhci.preparation.halo_centre import STATED_PX, Centre, checked_centre
from diffhci.preparation.occulter import occulter_radius_px
from diffhci.scene.locate import locate_star

_CORE_CONTRAST = 2.0  # over its surroundings, from which a peak behind an occulting spot is the star
_CORE_ERROR_FWHM = 0.04  # an allowance for how far diffraction by the spot moves that peak
_MODEL_ERRORS = np.array([[1.0, 3.0], [0.8, 0.2]])  # multiples of an optical model's usual error, and their chances
_SPOT_SNR = 4.0  # the faintest of the four spots must stand this far above the noise of their ring


def star_in(image: np.ndarray, usable: np.ndarray, guess_xy: np.ndarray, fwhm_px: float) -> Centre | None:
    """Measure the star's pixel in a typical frame, or return None if nothing in it can.

    The star's own core gives it where that shows through an occulting spot, and otherwise the halo does.
    """
    halo = Centre.of_halo(image, usable, guess_xy, fwhm_px)
    if halo is None or (radius_px := occulter_radius_px(image, usable, halo.mean_xy, fwhm_px)) is None:
        return halo
    core_xy = _peak(smooth := ndimage.gaussian_filter(image, fwhm_px / 2.355), halo.mean_xy, radius_px / 3)
    apart_px = np.linalg.norm(pixel_positions(image.shape) - core_xy, axis=-1)
    around = smooth[usable & (apart_px > fwhm_px) & (apart_px < 2 * fwhm_px)]
    if not (len(around) and resample(smooth, core_xy) > _CORE_CONTRAST * np.median(np.abs(around))):
        return halo
    return Centre(core_xy[None], np.array([_CORE_ERROR_FWHM * fwhm_px]), np.ones(1))


def by_optics(frames: Frames) -> tuple[Frames, float]:
    """Check the stated position of the star at each pointing against the frames' optical model.

    Returns:
        The frames, with any position that is wrong put right; and the error that is left, in mas.
    """
    instrument, scale_mas = Instrument.load(frames.instrument), np.mean(frames.pixel_scale_mas)
    grid, usual_px = instrument.spec["grid"], instrument.alignment.star_mas / scale_mas
    half_width = min(grid.get("search_px", grid["half_width_px"]), max(frames.shape) // 2)
    prior = STATED_PX._replace(widths=(usual_px, *STATED_PX.widths[1:]))
    _, firsts, pointings = np.unique(np.c_[frames.angle_deg, frames.star_xy], True, True, axis=0)
    shifts_px, errors_px = np.zeros((len(firsts), 2)), np.full(len(firsts), usual_px)
    for k, frame in enumerate(map(frames.__getitem__, firsts) if usual_px else ()):
        with contextlib.suppress(InputError):  # no star shows, and the method will say what that means for it
            found_xy = np.tile(locate_star(frame, half_width, "A frame"), (2, 1))
            found = Centre(found_xy, usual_px * _MODEL_ERRORS[0], _MODEL_ERRORS[1])
            shifts_px[k], errors_px[k] = checked_centre(frame.star_xy[0], found, prior)
    error_mas = max(round(float(scale_mas * errors_px.mean()), 6), instrument.alignment.star_mas)
    return frames.replace(star_xy=frames.star_xy + shifts_px[pointings]), error_mas


def by_registration(
    cube: np.ndarray, usable: np.ndarray, guess_xy: np.ndarray, fwhm_px: float
) -> tuple[np.ndarray, float]:
    """Register each frame on the median frame, and find the star in that.

    Returns:
        The star's (x, y) in each frame, and the error of their mean on each axis, in pixels.
    """
    reach = min(int(9 * fwhm_px), int(room_px(guess_xy, cube.shape)))
    corner = guess_xy.astype(int) - reach
    window = np.s_[..., corner[1] : corner[1] + 2 * reach + 1, corner[0] : corner[0] + 2 * reach + 1]
    frames, clear = cube[window], ndimage.binary_erosion(usable[window], iterations=2)
    frames = ndimage.gaussian_filter(np.arcsinh(frames / (np.abs(frames).mean() or 1)), fwhm_px / 8, axes=(1, 2))
    xy = pixel_positions(clear.shape)
    inner = xy[(np.linalg.norm(xy - reach, axis=-1) < 0.7 * reach) & clear]
    mean = np.median(frames, axis=0)  # which leaves out a companion that turns with the sky
    for _ in range(2):
        model = resample(mean, inner)
        shifts = np.array([_shift(frame, model, inner) for frame in track(frames, "Centring")])
        mean = np.median([resample(frame, xy + shift) for frame, shift in zip(frames, shifts, strict=True)], axis=0)
    if (found := star_in(np.median(cube[:: 1 + len(cube) // 100], axis=0), usable, guess_xy, fwhm_px)) is None:
        raise InputError(f"The frames show no halo near {guess_xy.tolist()}. Give --star-xy, nearer to the star.")
    return found.mean_xy + shifts - shifts.mean(axis=0), found.error_px


def _at(spline: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(spline, xy.T[::-1], float, prefilter=False, mode="nearest")


def _shift(frame: np.ndarray, model: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Return the shift at which the frame best matches ``model`` at the pixels ``xy``, whatever its level."""
    spline, wanted = ndimage.spline_filter(frame), _standardised(model)

    def residuals(moved: np.ndarray) -> np.ndarray:
        return _standardised(_at(spline, xy + moved - 1)) - wanted

    # The steps are relative, so the fit starts from one. Under Cauchy's loss a companion counts for little.
    return optimize.least_squares(residuals, np.ones(2), diff_step=1e-3, xtol=1e-3, loss="cauchy", f_scale=0.3).x - 1


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


def by_spots(cube: np.ndarray, guess_xy: np.ndarray, radius_px: float, fwhm_px: float) -> tuple[np.ndarray, float]:
    """Find the star in each frame as the middle of four satellite spots in a square, about ``radius_px`` from it.

    Returns:
        The star's (x, y) in each frame, and the error of their mean from the square's two diagonals, in pixels.
    """

    def peaked(image: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(image, fwhm_px / 2.355) - ndimage.gaussian_filter(image, fwhm_px)

    mean = ndimage.maximum_filter(filtered := peaked(cube.mean(axis=0)), round(fwhm_px))
    radii, turns = radius_px * np.linspace(0.85, 1.15, 13), np.radians(np.arange(0, 360, 2.0)).reshape(4, -1)
    trials = guess_xy + radii[:, None, None, None] * np.stack([np.cos(turns), np.sin(turns)], axis=-1)
    faintest = resample(ndimage.gaussian_filter(mean, 1), trials, order=1).min(axis=1)
    ring, turn = np.unravel_index(faintest.argmax(), faintest.shape)
    if not faintest.max() > _SPOT_SNR * 1.48 * np.median(np.abs(resample(filtered, trials, order=1))):
        raise InputError(
            f"The frames show no four satellite spots {radius_px:.0f} pixels from the star. Check --spots-mas."
        )
    places = [_peak(filtered, xy, 1.2 * fwhm_px) for xy in trials[ring, :, turn]]
    spots = np.array([[_peak(image, xy, fwhm_px) for xy in places] for image in map(peaked, track(cube, "Centring"))])
    apart = (spots[:, 0] + spots[:, 2] - spots[:, 1] - spots[:, 3]) / 4
    return spots.mean(axis=1), float(np.sqrt(np.mean(apart.mean(axis=0) ** 2 + apart.var(axis=0) / len(apart))))


def _peak(image: np.ndarray, near_xy: np.ndarray, reach_px: float) -> np.ndarray:
    """Return the (x, y) of the highest pixel within reach, refined by a parabola along each axis."""
    steps = np.arange(-int(reach_px), int(reach_px) + 1)
    x, y = (np.clip(round(place) + steps, 1, size - 2) for place, size in zip(near_xy, image.shape[::-1], strict=True))
    j, i = np.unravel_index(image[y[:, None], x].argmax(), (len(y), len(x)))
    lines = np.array([image[y[j], x[i] - 1 : x[i] + 2], image[y[j] - 1 : y[j] + 2, x[i]]])
    bends = np.minimum(lines @ [1, -2, 1], -1e-30)
    return np.array([x[i], y[j]]) + np.clip((lines[:, 0] - lines[:, 2]) / (2 * bends), -1, 1)
