"""``run``: every epoch of a system reduced, searched, sampled and reported."""

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import numpyro.distributions as dist
from astropy.table import Table
from matplotlib.figure import Figure

from diffhci.core.errors import InputError
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.limits import AbstractLimits
from diffhci.inference.priors import DEFAULT_SMA_AU
from diffhci.inference.sites import ELEMENTS
from diffhci.io.frames.options import FrameOptions
from diffhci.io.star import Star
from diffhci.io.store.checkpoint import checkpoint_path
from diffhci.io.store.folder import PathLike, check_destination
from diffhci.io.store.maps import read_map
from diffhci.io.store.objects import write_objects
from diffhci.io.system import System
from diffhci.pipeline.epoch.map_detection import MapDetection
from diffhci.pipeline.epoch.reduce_fringes import checked_fringes, is_interferometric
from diffhci.pipeline.epoch.reduction import Reduction
from diffhci.pipeline.fit import fit, read_terms
from diffhci.pipeline.masses.detection_probability import DetectionProbability, detection_probability
from diffhci.pipeline.masses.limits import MassLimits, mass_limits
from diffhci.pipeline.orbit import priors as fit_priors
from diffhci.pipeline.orbit.flux_models import FluxChoice, Photometric
from diffhci.pipeline.orbit.keywords import TableKeywords
from diffhci.pipeline.orbit.observed import Observed
from diffhci.pipeline.orbit.posterior import Posterior
from diffhci.pipeline.orbit.priors import prior_draws
from diffhci.pipeline.orbit.search_result import Search
from diffhci.pipeline.orbit.starting import search_space
from diffhci.pipeline.reduce import checked_visit, reduce
from diffhci.pipeline.result import AbstractResult, QuietRecord, Record, log
from diffhci.pipeline.search import search
from diffhci.pipeline.system_epochs import Epoch, naming_epoch, read_epochs
from diffhci.report import page
from diffhci.stacking.epochs import epoch_dates
from diffhci.stats.false_alarm import DETECTED_BELOW

RUN_STATE = "run.diffhci"

_NOISE_ABOVE = 0.1  # a track with a higher false-alarm probability is no evidence of a planet


@dataclasses.dataclass(frozen=True)
class SystemMasses:
    """A system's limits on mass and its detection probability.

    ``limits`` are those of each reduced epoch, by its number. ``probability`` is of all epochs together.
    """

    limits: dict[int, MassLimits]
    probability: DetectionProbability

    @classmethod
    def of(
        cls,
        reductions: Mapping[int, Reduction],
        maps: Sequence[LikelihoodMap],
        limits: Sequence[AbstractLimits],
        evolution: Photometric,
        star: Star,
        seed: int,
    ) -> Self:
        """Compute both from a system's reductions, and from the epochs that were given as ``maps`` and ``limits``."""
        every = [reduction.stated_limits(completeness=0.5).map for reduction in reductions.values()]
        every += [MapDetection.of(likelihood).limits(0.5, DETECTED_BELOW) for likelihood in maps]
        each = {n: mass_limits(reduction.stated_limits().map, evolution, star) for n, reduction in reductions.items()}
        return cls(each, detection_probability([*every, *limits], evolution, star, seed=seed))

    def section(self) -> page.Section:
        caption = "The chance that one epoch or more, each by itself, would have shown a planet."
        each = [page.picture(own.plot(), f"The limits of epoch {n}, as masses.") for n, own in self.limits.items()]
        return page.Section("Masses", [page.picture(self.probability.plot(), caption), *each])

    def _write_files(self, folder: Path) -> None:
        self.probability.save(folder / "detection_probability.fits")
        for number, limits in self.limits.items():
            limits.save(folder / f"epoch-{number}" / "mass_limits.ecsv")
            limits.save(folder / f"epoch-{number}" / "mass_limits.fits")


@dataclasses.dataclass(frozen=True, repr=False)
class Run(AbstractResult):
    """The results of every step that ``run`` took for one system.

    Attributes:
        name: The star's.
        reductions: By their epoch's number in the file, from 1.
        search: None with maps of fewer than two dates.
        posterior: The joint fit.
        record: Every step's settings, diagnostics and warnings.
        masses: Each epoch's mass ``limits`` and the detection ``probability``; None without an age and a grid.
    """

    name: str
    reductions: dict[int, Reduction]
    search: Search | None
    posterior: Posterior
    record: Record
    masses: SystemMasses | None = None

    def _title(self) -> str:
        return f"diffhci: {self.name}"

    @property
    def failed(self) -> bool:
        """Whether the joint fit leaves the data unexplained."""
        return self.posterior.failed

    def headline(self) -> str:
        if self.failed:  # the search's best track would pass for the orbit
            return self.posterior.headline()
        return " ".join(part.headline() for part in self._joint())

    def plot(self) -> Figure:
        """Plot orbits drawn from the posterior."""
        return self.posterior.plot()

    def table(self) -> Table:
        """Return the posterior's summary."""
        return self.posterior.table()

    def _sections(self) -> list[page.Section]:
        sections = [section for part in self._joint() for section in part._sections()]
        sections += [self.masses.section()] if self.masses else []
        for number, reduction in self.reductions.items():
            blocks = [block for section in reduction._sections() for block in section.blocks]
            sections.append(page.Section(f"Epoch {number}", [page.paragraph(reduction.headline()), *blocks]))
        return sections

    def _write_files(self, folder: Path) -> None:
        for number, reduction in self.reductions.items():
            (folder / f"epoch-{number}").mkdir()
            reduction._write_files(folder / f"epoch-{number}")
        if self.masses is not None:
            self.masses._write_files(folder)
        for number, reduction in self.reductions.items():
            reduction._write_summary(folder / f"epoch-{number}")
        for part in self._joint():
            part._write_files(folder)
        write_objects({"name": self.name, "epochs": list(self.reductions)}, folder / RUN_STATE)

    def _joint(self) -> list[AbstractResult]:
        return [part for part in (self.search, self.posterior) if part is not None]


def run(system: PathLike, *, seed: int = 0, out: PathLike | None = None, overwrite: bool = False) -> Run:
    """Reduce, search and fit all that a ``SYSTEM.toml`` lists. Where no planet is found, the fit gives upper limits.

    Args:
        system: The file's path. Paths in it are relative to it.
        seed: Of every random choice.
        out: A folder in which to save the result.
        overwrite: Whether to replace a result that is there.
    """
    check_destination(out, overwrite=overwrite)
    record = Record("run", seed)
    with record.keeping_warnings():
        spec, epochs = read_epochs(system)
    options = spec.host | spec.measured | spec.options
    grid = Photometric(**options.pop("evolution")) if "evolution" in options else None
    if grid is not None and options.get("flux_model", "evolution") == "evolution":
        options["evolution"] = grid
    with jax.enable_x64(True):
        space = _checked_priors(spec, grid, options.get("evolution"))
    record.add_inputs([system, *(epoch.options.get(key) for epoch in epochs for key in ("map", "limits"))])
    with record.keeping_warnings():
        limits = [epoch.read_limits() for epoch in epochs if epoch.kind == "limits"]
    given = {epoch.number: read_map(epoch.options["map"]) for epoch in epochs if epoch.kind == "map"}
    reductions = _reduced([epoch for epoch in epochs if epoch.kind == "science"], system, spec, record)
    by_number = given | {n: dataclasses.replace(own.map, name=f"epoch {n}") for n, own in reductions.items()}
    imaged = [epoch for epoch in epochs if epoch.number in by_number]
    maps = [epoch.aligned(by_number[epoch.number]) for epoch in imaged]
    masses = None
    if grid is not None and epochs:
        try:
            masses = SystemMasses.of(reductions, list(given.values()), limits, grid, spec.star, seed)
        except InputError as error:
            record.warn(f"There are no mass limits. {error}")

    found = None
    if len(maps) > 1 and len(epoch_dates(maps)[0]) > 1:
        motion = {key: value for key, value in spec.host.items() if key in ("radec_deg", "proper_motion_mas_yr")}
        # Other data may well show a planet that the maps cannot.
        with contextlib.suppress(InputError) if spec.measured else contextlib.nullcontext():
            seen = search_space(maps, space)
            star: dict[str, Any] = {"mass_msun": seen.mtot_msun, "parallax_mas": seen.parallax_mas}
            found = search(maps, **star, **motion, sma_au=seen.sma_range_au * [1, 1.0001], seed=seed)
            _absorb(record, "search", found)
    images = [
        reductions[e.number].pixels().with_map(m, e.north_deg[0] if e.north_deg else 0.0) if e.pixels else m
        for e, m in zip(imaged, maps, strict=True)
    ]
    checkpoint = checkpoint_path(None, out)
    start = found.tracks[0] if found and not spec.measured and _is_free(spec) else None
    posterior = fit(images, limits=limits, start=start, seed=seed, checkpoint=checkpoint, **options)
    _absorb(record, "fit", posterior)
    if found and found.false_alarm_probs()[0] > _NOISE_ABOVE and not (spec.measured or posterior.undetected()):
        record.warn(
            "The search detects no orbiting source, though the fit's Bayes factor favours one. Trust the search."
        )
    result = Run(spec.name, reductions, found, posterior, record, masses)
    if out is not None:
        result.save(out, overwrite=overwrite)
    if checkpoint is not None:
        checkpoint.unlink(missing_ok=True)
    return result


def _reduced(epochs: Sequence[Epoch], path: PathLike, spec: System, record: Record) -> dict[int, Reduction]:
    for epoch in epochs:  # a fault in the last epoch must not cost the reductions before it
        with naming_epoch(epoch.number, path):
            _check_frames(epoch)
    reductions = {}
    for epoch in epochs:
        with naming_epoch(epoch.number, path):
            reductions[epoch.number] = reduce(**epoch.options, star=spec.star, seed=record.seed + epoch.number)
            if epoch.pixels:
                reductions[epoch.number].products.engine.of_frames.check_smooth("There is no likelihood for the pixels")
        _absorb(record, f"epoch {epoch.number}", reductions[epoch.number])
    return reductions


def _check_frames(epoch: Epoch) -> None:
    options = epoch.options
    dates_mjd: Any
    if is_interferometric(options):
        if epoch.pixels:
            raise InputError("pixels is for frames. Interferometric data are always fitted with their exact model.")
        dates_mjd = checked_fringes(options, QuietRecord("run", 0)).epoch_mjd
    else:
        layout = FrameOptions.among(options)
        visit = checked_visit(options["science"], options.get("reference"), layout, options.get("method"))
        dates_mjd = visit.science.epoch_mjd
    if np.isnan(dates_mjd).any():
        raise InputError("The data have no date. Give the epoch an mjd.")


def _checked_priors(spec: System, grid: Photometric | None, fitted: Photometric | None) -> dict[str, np.ndarray]:
    """Read the tables and check the priors, before any reduction. Gives draws of what a search needs.

    ``fitted`` is the grid again, if the fit takes its fluxes from it.
    """
    with warnings.catch_warnings(action="ignore"):  # the fit gives them
        observed = Observed.of(read_terms(Record("run", 0), TableKeywords(**spec.measured)))
    given = spec.options["priors"]
    priors = fit_priors.planet_priors(fit_priors.planet_names(None, given, observed), given, None)
    fit_priors.instrument_priors(spec.options["instruments"], observed)
    fit_priors.outlier_prob(spec.options.get("outlier_prob"), observed)
    if grid is not None and (grid.grid is None or "age_myr" not in spec.host):
        raise InputError("[evolution] needs a grid, and age_myr in [star].")
    age = {"age_myr": fit_priors.star_prior(spec.host["age_myr"], "age_myr")} if grid else {}
    FluxChoice(spec.options.get("flux_model", "evolution" if fitted else "auto"), observed, fitted).check(priors, age)
    if grid is not None and fitted is None:
        grid.loaded  # noqa: B018 (refuses a bad file)
    mass, parallax = (fit_priors.star_prior(spec.host[name], name) for name in ("mass_msun", "parallax_mas"))
    sizes = [prior_draws(own.get("sma_au", dist.LogUniform(*DEFAULT_SMA_AU))) for own in priors.values()]
    return {"sma_au": np.concatenate(sizes), "mtot_msun": prior_draws(mass), "parallax_mas": prior_draws(parallax)}


def _is_free(spec: System) -> bool:
    """Tell whether the search's tracks suit the fit, as they do unless a prior is on an angle or fixes an element."""
    priors = [item for own in spec.options["priors"].values() for item in own.items()]
    return not any(name in ELEMENTS[2:6] or isinstance(prior, float) for name, prior in priors)


def _absorb(record: Record, step: str, result: AbstractResult) -> None:
    """Add one step's record to the run's."""
    log.info("%s: %s", step.capitalize(), result.headline())
    record.settings[step], record.diagnostics[step] = result.record.settings, result.record.diagnostics
    record.input_sha256 |= result.record.input_sha256
    record.timings_s[step] = round(sum(result.record.timings_s.values()), 2)
    record.warnings += [f"{step.capitalize()}: {warning}" for warning in result.record.warnings]
