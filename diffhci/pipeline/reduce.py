"""``reduce``: from one epoch's frames to a likelihood map, candidates and limits."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from diffhci.core.errors import InputError, unknown_name
from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import Alignment
from diffhci.core.sky import polar_from_offset
from diffhci.detection.detect import Detection, detect
from diffhci.detection.sequence import Channels
from diffhci.detection.tuned import MAX_BRIGHT
from diffhci.io.arrays import read_wavelengths
from diffhci.io.exposure import expand
from diffhci.io.folder import PathLike, check_destination
from diffhci.io.frames import FrameOptions, read_frames
from diffhci.io.star import Star
from diffhci.optics.instrument import Instrument
from diffhci.optics.response import AbstractResponse
from diffhci.pipeline import sequence_methods
from diffhci.pipeline.calibrate import calibrated_model
from diffhci.pipeline.inputs import check_count, check_positive, host_star, numbers
from diffhci.pipeline.methods import METHODS, default_method
from diffhci.pipeline.prepared import MethodInputs
from diffhci.pipeline.reduction import Reduction
from diffhci.pipeline.result import Record
from diffhci.pipeline.sequence_inputs import SequenceOptions, channels_of, measured_psfs, prepared_sequence
from diffhci.scene.scene import optical_response
from diffhci.speckles.zones import MAX_LIBRARY


def reduce(
    science: Any,
    *,
    reference: Any = None,
    calibration: Any = None,
    method: str | None = None,
    star: Star | None = None,
    star_flux: float | None = None,
    teff_k: float | None = None,
    mags: Mapping[str, float] | None = None,
    spectrum: Any = None,
    opd: PathLike | None = None,
    background: Any = None,
    angles: Any = None,
    psf: Any = None,
    fwhm_mas: float | None = None,
    pixel_scale_mas: float | None = None,
    star_xy: Sequence[float] | None = None,
    mjd: float | None = None,
    instrument: str | None = None,
    filter: str | None = None,
    radius_mas: float | None = None,
    wavelengths: Any = None,
    template: Any = None,
    transmission: Any = None,
    centre: bool = False,
    spots_mas: float | None = None,
    star_error_mas: float | None = None,
    scale_error: float | None = None,
    anamorphism: Sequence[float] | None = None,
    north_deg: Any = None,
    reject_sigma: float | None = None,
    bin_frames: int | None = None,
    high_pass_mas: float | None = None,
    diversity: str | None = None,
    protection_fwhm: float | None = None,
    annulus_fwhm: float | None = None,
    rank: int | None = None,
    recipe: PathLike | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Reduction:
    """Remove the starlight from one epoch, and map the flux of a planet at every position.

    JWST files need only ``science`` and ``reference``. The options from ``angles`` to ``filter`` give
    what a header lacks. Those from ``wavelengths`` to ``annulus_fwhm`` are for sequences with no instrument model.

    Args:
        science: FITS paths or patterns, arrays ``[frame, y, x]``, or :class:`Frames`.
        reference: Frames of other stars, in the same forms.
        calibration: The result of :func:`calibrate`, its folder, or a fitted :class:`PSFModel`. For ``flip``,
            references given with it take the place of its own.
        method: ``flip`` (the default for JWST with a reference), ``flip-paper`` or ``residual``; or ``klip``, ``fmmf``,
            ``median``, ``loci``, ``andromeda``, ``nmf``, ``trap``, ``4s``, ``paco`` or ``paco-full``.
        star: For JWST, its spectrum starts the fit of the star's colour, and a magnitude gives contrasts.
            ``teff_k``, ``mags`` and ``spectrum`` set those fields of it.
        star_flux: In the unit of the planet's flux; gives contrasts.
        opd: A FITS file with the telescope's measured wavefront.
        background: Exposures of blank sky, if they are not marked ``BKGDTARG``.
        angles: The position angle of each frame's +y axis, in degrees: a file, a list, or one number for all.
        psf: An image of a point source; or one for each frame, each channel, or both. Fluxes are multiples of it.
        fwhm_mas: Where there is no PSF, the width of a Gaussian with a peak of one.
        star_xy: The star's pixel, counting from 0.
        instrument: A mask such as ``MASK335R``, or the path of an instrument's TOML file.
        radius_mas: Half the width to which frames are cut. The default is 40 pixels for JWST, and no cut otherwise.
        wavelengths: In microns, for cubes ``[channel, frame, y, x]``. Widths in mas are then those at the longest.
        template: The planet's relative flux in each channel. It is flat by default.
        transmission: A table of ``sep_mas`` and the ``transmission`` of the mask.
        centre: Find the star in each frame, by the halo's symmetry. With ``spots_mas``, by four spots that far out.
        star_error_mas: With ``scale_error``, a fraction, it joins the errors of all positions.
        anamorphism: The factors by which x and y must be stretched to make the pixels square.
        north_deg: Added to every angle; or that and its error.
        reject_sigma: Leave out the frames that are this much less like the median frame than most.
        bin_frames: Average up to this many neighbouring frames.
        high_pass_mas: Subtract from the frames their blur by a Gaussian of this FWHM.
        diversity: Which of ``adi``, ``sdi`` and ``rdi`` give references, as in ``adi+sdi``. By default all that can.
        protection_fwhm: How far a planet must move between a frame and its references.
        annulus_fwhm: The width of the zones.
        rank: The number of modes. Injected planets choose it and the protection, unless they are given.
        recipe: A TOML file with the schedule of ``flip-paper``.
        out: A folder in which to save the result.
    """
    check_destination(out, overwrite=overwrite)
    check_positive(
        star_flux=star_flux, fwhm_mas=fwhm_mas, annulus_fwhm=annulus_fwhm, protection_fwhm=protection_fwhm or None
    )
    check_count(0, seed=seed, rank=rank)
    science, reference = expand(science), expand([] if reference is None else reference)
    options = FrameOptions(
        angles, pixel_scale_mas, star_xy, mjd, instrument, filter, radius_mas, opd, background, wavelengths
    )
    preparation = SequenceOptions(
        template, transmission, centre, spots_mas, star_error_mas, scale_error, anamorphism, north_deg, reject_sigma,
        bin_frames, high_pass_mas,
    )  # fmt: skip
    zoning = {"protection_fwhm": protection_fwhm, "annulus_fwhm": annulus_fwhm, "diversity": diversity}
    channels = channels_of(None if wavelengths is None else read_wavelengths(wavelengths), template)
    record = Record("reduce", seed)
    backgrounds = expand([] if background is None else background)
    record.add_inputs([*science, *reference, *backgrounds, angles, psf, recipe, instrument, opd, spectrum])
    record.add_inputs([wavelengths, template, transmission])
    star, calibration = host_star(star, teff_k, mags, spectrum), calibrated_model(calibration, record)

    with jax.enable_x64(False):
        with record.timed("read"), record.keeping_warnings():
            frames, library = checked_frames(science, reference, options, method)
        _warn_of_odd_frames(frames, record)
        if not method and not frames.instrument and any(value is not None for value in (rank, *zoning.values())):
            method = "klip"
        method = method or default_method(
            frames,
            len(channels),
            record,
            has_reference=library is not None or calibration is not None,
            has_recipe=recipe is not None,
        )
        given = {"calibration": calibration, "rank": rank, "recipe": recipe, **zoning}
        choose = _checked_method(method, frames, given, preparation.given() + ["wavelengths"] * (len(channels) > 1))
        if calibration is not None and calibration.reference is not None:
            frames = frames.replace(wavefront=frames.wavefront or calibration.reference.wavefront)
        if star_flux is None and frames.instrument:
            with record.keeping_warnings():
                star_flux = star.flux_jy(frames.instrument, frames.band)
        elif star_flux is None and star.mags:
            record.warn("A magnitude gives contrasts only with an instrument model. Give the star's flux instead.")
        record.settings = {"method": method} | _geometry(frames, library)
        with record.timed("prepare"):
            if choose is None:
                response, prepare = _response(frames, psf, fwhm_mas, pixel_scale_mas, record), METHODS[method].prepare
                assert prepare is not None
                prepared = prepare(MethodInputs(frames, library, response, calibration, star, rank, recipe, record))
                alignment = Instrument.load(frames.instrument).alignment if frames.instrument else Alignment()
            else:
                if bin_frames is None and not method.startswith("paco"):
                    # The others take their references from so many frames, which should hold all the light.
                    size = math.ceil(len(frames) / len(channels) / MAX_LIBRARY)
                    preparation = dataclasses.replace(preparation, bin_frames=size)
                stacks = [frames, library]
                del frames, library
                sequence, alignment = prepared_sequence(stacks, psf, fwhm_mas, channels, preparation, record)
                settings = sequence_methods.Settings(sequence, method, rank, protection_fwhm, annulus_fwhm, diversity)
                prepared = sequence_methods.prepared(choose(settings), settings, record)
        frames, response = prepared.field.frames, prepared.field.response
        record.settings |= {"fwhm_mas": response.fwhm_mas, "flux_unit": response.unit, "star_flux": star_flux}
        with record.timed("detect"):
            detection = detect(
                prepared.tune,
                prepared.field,
                prepared.known,
                name=f"{frames.band} map of MJD {frames.epoch_mjd.mean():.4f}".strip(),
                star_flux=star_flux,
                alignment=alignment,
                throughput_corrected=method != "residual",
            )
    drift = prepared.finish(detection.tuned)
    _diagnose(detection, frames, record)
    result = Reduction(frames, detection, record, drift)
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result


def checked_frames(
    science: list[Any], reference: list[Any], options: FrameOptions, method: str | None
) -> tuple[Frames, Frames | None]:
    """The science and reference frames, after every check that needs no reduction."""
    if method is not None and method not in METHODS:
        raise unknown_name("method", str(method), METHODS)
    check_positive(pixel_scale_mas=options.pixel_scale_mas, radius_mas=options.radius_mas)
    if options.star_xy is not None:
        numbers(options.star_xy, "star_xy", [2], "the star's x and y")
    if options.mjd is not None:
        options = dataclasses.replace(options, mjd=numbers(options.mjd, "mjd", [1], "one Modified Julian Date")[0])
    expand(science + reference)  # a science file cannot be its own reference
    with jax.enable_x64(False):
        frames, library = read_frames(science, reference, options, subtracted=method == "residual")
    if library is not None and (copies := frames.copies_in(library)):
        k, own = min(copies.items())
        raise InputError(f"Reference frame {k} (from 0) has the pixels of science frame {own}. Leave it out.")
    return frames, library


def _checked_method(method: str, frames: Frames, given: Mapping[str, Any], preparing: list[str]) -> Any:
    """What sets it up for a sequence, or None if it takes these frames as they are."""
    entry, names = METHODS[method], [name for name, value in given.items() if value is not None]
    for name in (name for name in names if name not in entry.options):
        raise InputError(f"{name} does not apply to the method {method}.")
    if entry.choose is not None and not frames.instrument:
        return entry.choose
    if entry.prepare is None:
        raise InputError(f"{method} is for a sequence with a measured PSF. With an instrument model, use flip or klip.")
    for name in (name for name in (*preparing, *names) if name not in ("calibration", "rank", "recipe")):
        raise InputError(f"{name} is for a sequence with a measured PSF, not for {frames.instrument or method}.")
    return None


def _warn_of_odd_frames(frames: Frames, record: Record) -> None:
    if len(frames) > 2 and np.ptp(frames.angle_deg) > 0 and np.abs(frames.angle_deg).max() <= 2 * np.pi:
        record.warn("Every angle is within 6.3 of zero. They are read as degrees: convert them if they are radians.")
    if np.ptp(frames.epoch_mjd) > 30:
        record.warn(
            f"The frames span {np.ptp(frames.epoch_mjd):.0f} days, in which a planet may move. Reduce epochs apart."
        )


def _response(
    frames: Frames, psf: Any, fwhm_mas: float | None, pixel_scale_mas: float | None, record: Record
) -> AbstractResponse:
    if frames.instrument:
        if any(value is not None for value in (psf, fwhm_mas, pixel_scale_mas)):
            record.warn(
                "The instrument model gives the PSF, its width and the pixel scale; the ones given are not used."
            )
        return optical_response(frames)
    return measured_psfs(frames, psf, fwhm_mas, Channels(), record)[0]


def _geometry(frames: Frames, library: Frames | None) -> dict[str, Any]:
    return {
        "instrument": frames.instrument or None,
        "band": frames.band,
        "science_frames": len(frames),
        "reference_frames": 0 if library is None else len(library),
        "frame_shape": frames.shape,
        "star_xy": frames.star_xy.mean(axis=0),
        "pixel_scale_mas": frames.pixel_scale_mas,
        "first_and_last_angle_deg": frames.angle_deg[[0, -1]],
    }


def _diagnose(detection: Detection, frames: Frames, record: Record) -> None:
    noise = detection.rescaling
    record.diagnostics |= {
        "bad_pixels": sum(int(np.sum(sigma == np.inf)) for sigma in frames.sigma),
        "snr_scatter_before_rescaling": noise.scatter_before,
        "snr_scatter_held_out": noise.scatter_held_out,
        "independent_samples": round(noise.samples),
        "tail_degrees_of_freedom": noise.tail_dof,
        "sources_fitted": len(detection.sources),
    }
    if not 0.85 <= noise.scatter_held_out <= 1.15:
        record.warn(f"S/N scatters by {noise.scatter_held_out:.2f}, not 1, in held-out sectors: the noise is lopsided.")
    field = detection.tuned.field
    if (
        lost := field.seen & ~detection.map.seen
    ).sum() > 2 * field.response.fwhm_mas**2 / field.grid.pixel_scale_mas**2 and not frames.instrument:
        low, high = np.quantile(field.grid.separations_mas()[lost], [0, 1])
        record.warn(
            f"From {low:.0f} to {high:.0f} mas, positions are marked unseen: under 2% of a planet survives there. "
            f"The frames turn by {field.turn_deg:.2g} degrees, and nothing moves it far enough from its speckles."
        )
    if detection.extended.any():
        flux = np.where(detection.extended & detection.map.seen, detection.map.flux, -np.inf)
        sep_mas, pa_deg = polar_from_offset(detection.map.grid.offsets_mas().reshape(-1, 2)[np.argmax(flux)])
        record.warn(
            f"There is extended light, such as a disc or a galaxy, brightest at {sep_mas:.0f} mas, PA {pa_deg:.0f}. "
            "It counts as noise, so all false-alarm probabilities and limits are cautious, and residual.fits shows "
            "only part of it."
        )
    for flux, *offset_mas in detection.unseen_sources:
        sep_mas, pa_deg = polar_from_offset(np.array(offset_mas))
        record.warn(
            f"A source of about {flux:.2g} {detection.map.unit} lies near {sep_mas:.0f} mas, PA {pa_deg:.0f}, on bad "
            "or saturated pixels or outside the searched field. It was subtracted, but is not among the candidates."
        )
    if not detection.converged:
        record.warn("The fit of the bright sources did not settle, so their fluxes and positions may be biased.")
    if len(detection.sources) == MAX_BRIGHT:
        record.warn(
            f"{MAX_BRIGHT} bright sources were fitted, which is the limit. Is there a disc, or a crowded field?"
        )
