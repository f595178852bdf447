"""``simulate`` and ``inject``: frames of a proposed observation, and sources added to frames."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from astropy.table import Table
from matplotlib.figure import Figure

from diffhci.core.checks import check_count, check_positive, numbers
from diffhci.core.device import namespace, on_host, traced
from diffhci.core.errors import InputError, check_known
from diffhci.core.frames import Frames
from diffhci.core.quantities import checked_mjd, plain, plain_units
from diffhci.core.source import Source
from diffhci.io.frames.arrays import read_psfs
from diffhci.io.frames.jwst import write_calints
from diffhci.io.store.folder import PathLike, as_path, staged_folder
from diffhci.io.store.objects import write_objects
from diffhci.optics.catalogue import for_band
from diffhci.optics.response import AbstractResponse, MeasuredResponse
from diffhci.pipeline.epoch.reduction import Reduction
from diffhci.pipeline.epoch.sources import as_sources, placed_sources, points_and_discs
from diffhci.pipeline.reduce import reduce
from diffhci.report import epoch_figures
from diffhci.scene.disc import Disc
from diffhci.scene.integrations import Defects, split_exposure
from diffhci.scene.observation import Observation
from diffhci.scene.scene import Scene, optical_response
from diffhci.scene.sequence import Shot, draw_shots, expose, telescope_for, with_noise

SIMULATION_STATE = ".simulation.diffhci"  # hidden, so that a pattern for the exposures does not match it

_MAX_OFFSET_PX = 10
_SUFFIX = "_calints.fits"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Simulation:
    """Simulated frames, with the truth behind them.

    Attributes:
        shots: The pointing, wavefront drift and so on of each exposure: the rolls, then the references.
        exposures: Their frames, a few pixels wider than ``science`` and ``reference``.
        light: The same without noise.
    """

    observation: Observation
    seed: int
    shots: Sequence[Shot]
    exposures: Frames
    light: Frames

    def __repr__(self) -> str:
        plan, rolls = self.observation, len(self.observation.rolls_deg)
        return (
            f"<Simulation: a star of {plan.star_jy:g} Jy in {plan.instrument} {plan.filter} with {len(plan.planets)} "
            f"planet(s), {rolls} science and {len(self.shots) - rolls} reference exposure(s), seed {self.seed}>"
        )

    def plot(self) -> Figure:
        """Plot the first science frame, and then the first reference frame if there is one."""
        return epoch_figures.frames_figure([frames for frames in (self.science, self.reference) if frames is not None])

    @property
    def science(self) -> Frames:
        """One frame for each roll, with the star's true position."""
        return self._field(slice(len(self.observation.rolls_deg)))

    @property
    def reference(self) -> Frames | None:
        """One frame for each dither of each reference star; None if there is no such star."""
        return self._field(slice(len(self.observation.rolls_deg), None)) if self.observation.references else None

    def reduce(self, method: str | None = None, **options: Any) -> Reduction:
        """Reduce the frames, with the default method unless one is named."""
        options = {"star_flux": self.observation.star_jy, "seed": self.seed} | options
        return reduce(self.science, reference=self.reference, method=method, **options)

    def contrast_curve(self, method: str | None = None, **options: Any) -> Table:
        """Return the 5-sigma ``flux_limit`` in Jy, and ``contrast``, that a reduction of these frames reaches."""
        return self.reduce(method, **options).limits().table()

    def save(
        self,
        path: PathLike,
        *,
        integrations: int = 10,
        flagged: float = 0.01,
        hot: float = 0.001,
        cosmic_rays: float = 0.001,
        overwrite: bool = False,
    ) -> list[Path]:
        """Write one ``calints`` file for each exposure, as the archive would hold it, and return the paths.

        Headers give the reference pixel, not the star. The integrations average to this simulation's frames,
        but for the defects. ``load`` gives the simulation back from the folder.

        Args:
            path: A folder, which is made if need be.
            integrations: In each file.
            flagged: The fraction of pixels that are NaN and marked in ``DQ``.
            hot: The fraction that read high in every integration, with no flag.
            cosmic_rays: The fraction hit in each integration, with no flag.
            overwrite: Whether to replace files that are there.
        """
        check_count(1, integrations=integrations)
        for name, value in {"flagged": flagged, "hot": hot, "cosmic_rays": cosmic_rays}.items():
            if not 0 <= numbers(value, name, [1], "a fraction of the pixels")[0] <= 0.5:
                raise InputError(f"{name} is {value!r}, but must be a fraction from 0 to 0.5.")
        targets = [shot.target.lower() for shot in self.shots]
        names = [f"{target}_{targets[: k + 1].count(target):02d}{_SUFFIX}" for k, target in enumerate(targets)]
        for stale in as_path(path).glob(f"*{_SUFFIX}"):
            if stale.name not in names:
                raise InputError(f"{stale} would be read as part of this simulation. Choose another folder.")
        rng = random_streams(self.seed)[3]
        defects = Defects.draw(self.exposures[0], flagged, hot, cosmic_rays, rng)
        with staged_folder(path, overwrite=overwrite) as staging:
            for k, (shot, name) in enumerate(zip(self.shots, names, strict=True)):
                write_calints(
                    split_exposure(self.exposures[k], integrations, defects, rng),
                    staging / name,
                    target=shot.target,
                    is_reference=k >= len(self.observation.rolls_deg),
                    dither_mas=shot.dither_mas.tolist(),
                )
            write_objects(self, staging / SIMULATION_STATE)
        return [as_path(path) / name for name in names]

    def _field(self, chosen: slice) -> Frames:
        return self.exposures[chosen].cropped(np.array(self.exposures.shape) // 2, self.observation.half_width_px)


def simulate(observation: Observation | None = None, *, seed: int = 0, **description: Any) -> Simulation:
    """Simulate a proposed observation, with optics on a finer grid, and with other aberrations, than fits assume.

    ``description`` takes the fields of :class:`~diffhci.scene.observation.Observation`, of which only
    ``star_jy`` is required. Given with an ``observation``, such as another simulation's, they change it::

        first = simulate(star_jy=0.3, reference_jy=1.0, dither="9-POINT-CIRCLE", rolls_deg=(0, 10))
        older = simulate(first.observation, reference_age_days=120)

    One seed gives one telescope and one draw of the noise, whatever the planets. The science frames do not
    depend on the references.

    Args:
        observation: One to start from.
        seed: Of the telescope, the pointings and the noise.
        **description: The fields of :class:`~diffhci.Observation`.
    """
    observation = describe(observation, **description)
    levels, count = observation.noise_levels(), len(observation.rolls_deg)
    telescope_rng, shot_rng, noise_rng, _ = random_streams(seed)
    with jax.enable_x64(False):
        telescope = telescope_for(observation, telescope_rng)
        shots = draw_shots(observation, telescope, shot_rng)
        field = telescope.blank.replace(epoch_mjd=np.array([observation.epoch_mjd]))
        for shot in shots:
            placed_sources(field.replace(angle_deg=np.array([shot.angle_deg])), shot.sources)
        light = [expose(telescope, shot) for shot in shots]
    science_rng, reference_rng = noise_rng.spawn(2)
    exposures = [
        with_noise(frame, levels, shot.exposure_s, science_rng if k < count else reference_rng)
        for k, (frame, shot) in enumerate(zip(light, shots, strict=True))
    ]
    return Simulation(observation, seed, shots, Frames.concatenate(exposures), Frames.concatenate(light))


def random_streams(seed: int) -> list[np.random.Generator]:
    """Return the generators of the telescope, the pointings and drifts, the noise, and the detector's defects."""
    check_count(0, seed=seed)
    return np.random.default_rng(seed).spawn(4)


@plain_units
def describe(observation: Observation | None = None, **changes: Any) -> Observation:
    """Build or change an observation, and check all its fields."""
    check_known("option", changes, [field.name for field in dataclasses.fields(Observation)])
    if observation is not None and not isinstance(observation, Observation):
        raise InputError(f"Expected an Observation, not {type(observation).__name__}. Name each option: star_jy=0.3.")
    if observation is None and "star_jy" not in changes:
        raise InputError("The star's flux is unknown. Give star_jy, in Jy.")
    plan = Observation(**changes) if observation is None else dataclasses.replace(observation, **changes)
    for field in dataclasses.fields(plan):
        if getattr(plan, field.name) is None and field.default is not None and field.name != "dither":
            raise InputError(f"{field.name} is None, but needs a value.")
    positive = ("star_jy", "exposure_s", "reference_jy", "reference_exposure_s", "wavefront_scale", "radius_mas")
    check_positive(**{name: getattr(plan, name) for name in positive})
    check_count(0, references=plan.references)
    for name in ("reference_age_days", "pointing_mas", "dither_error_mas"):
        _not_negative(getattr(plan, name), name, [1], "a number")
    _not_negative(plan.slew_drift_nm, "slew_drift_nm", [1, 2], "a value, or a mean and its standard deviation")
    if plan.noise is not None and not _not_negative(plan.noise, "noise", [2], "(sky, photon)")[0] > 0:
        raise InputError("The sky's noise must be positive. A simulation's .light has no noise.")
    if plan.reference_companions and not plan.references:
        raise InputError("reference_companions were given, but there is no reference star.")
    plan = dataclasses.replace(
        plan,
        instrument=for_band(str(plan.instrument), str(plan.filter)),
        filter=str(plan.filter).upper(),
        rolls_deg=tuple(numbers(plan.rolls_deg, "rolls_deg", range(1, 1001), "one angle for each exposure")),
        epoch_mjd=checked_mjd(numbers(plan.epoch_mjd, "epoch_mjd", [1], "one date")[0], "epoch_mjd"),
        dither=_checked_dither(plan.dither),
        planets=as_sources(plan.planets),
        reference_companions=as_sources(plan.reference_companions),
    )
    plan.model.filter_curve(plan.filter)
    plan.dither_offsets_mas()
    if plan.half_width_px < 2 * _MAX_OFFSET_PX:
        smallest_mas = 2 * _MAX_OFFSET_PX * min(plan.model.pixel_scale_mas)
        raise InputError(f"radius_mas is {plan.radius_mas}, but must be {smallest_mas:.0f} mas or more.")
    for name in ("star_offset_mas", "mask_offset_mas", "reference_shift_mas"):
        offset_mas = numbers(getattr(plan, name), name, [2], "x and y in mas")
        if np.abs(np.divide(offset_mas, plan.model.pixel_scale_mas)).max() > _MAX_OFFSET_PX:
            raise InputError(f"{name} is {offset_mas}, but must be within {_MAX_OFFSET_PX} pixels.")
    return plan


def _not_negative(value: Any, name: str, counts: Sequence[int], form: str) -> list[float]:
    values = numbers(value, name, counts, form)
    if min(values) < 0 or isinstance(value, str):
        raise InputError(f"{name} is {value!r}, but should be {form}, and not negative.")
    return values


def _checked_dither(dither: Any) -> Any:
    if dither is None or isinstance(dither, str):
        return dither or "NONE"
    form = "a pattern's name, or a list of (x, y) offsets in mas"
    dither = plain(dither, "dither", "mas")
    values = numbers(dither, "dither", range(2, 2001, 2), form)
    if np.shape(dither)[1:] != (2,):
        raise InputError(f"dither is {dither!r}, but should be {form}.")
    if 0 < np.abs(values).max() < 0.5:
        raise InputError(f"The dither offsets {dither!r} look like arcsec. Give them in mas.")
    return tuple(zip(values[::2], values[1::2], strict=True))


def inject(frames: Frames, sources: Source | Disc | Sequence[Source | Disc], *, psf: Any = None) -> Frames:
    """Return the frames with point sources or discs added, at each frame's own date and roll.

    Sources pass through the frames' nominal optics, mask included, and their fluxes are in Jy. Frames with
    no instrument model need ``psf``, an image or its file, and fluxes are multiples of it. No photon noise
    is added, and errors and bad pixels stay as they were. JAX can differentiate it with respect to the sources.

    Args:
        frames: As ``read`` or ``Frames.from_arrays`` gives them.
        sources: One or a list of ``FixedSource``, ``Planet`` or ``Disc``.
        psf: For frames with no instrument model.
    """
    if not isinstance(frames, Frames):
        raise InputError(f"inject takes Frames, not {type(frames).__name__}. Use read() or Frames.from_arrays().")
    if bool(frames.instrument) == (psf is not None):
        raise InputError(
            f"These frames have the optical model {frames.instrument}, which gives the PSF. Leave psf out."
            if frames.instrument
            else "These frames have no optical model. Give psf, an image of a point source."
        )
    sources, discs = points_and_discs(sources)
    with on_host():
        if not traced(frames, sources):
            placed_sources(frames, sources)
        response: AbstractResponse = (
            optical_response(frames)
            if psf is None
            else MeasuredResponse.from_psf(read_psfs(psf, 1, 1)[0, 0], frames.shape, frames.pixel_scale_mas[0])
        )
    light = Scene(response, sources, discs=discs)(frames)
    return frames.replace(data=frames.data + frames.good * namespace(light).asarray(light, np.float32))
