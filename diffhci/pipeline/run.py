"""``run``: every epoch of a system reduced, searched, sampled and reported."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from matplotlib.figure import Figure

from diffhci.core.errors import InputError
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.inference.priors import DEFAULT_SMA_AU
from diffhci.inference.sites import ELEMENTS
from diffhci.io.folder import PathLike, check_destination
from diffhci.io.frames import FrameOptions
from diffhci.io.limits import read_limits
from diffhci.io.maps import read_map
from diffhci.io.system import System, read_system
from diffhci.pipeline import fit_priors
from diffhci.pipeline.fit import fit, read_terms
from diffhci.pipeline.flux_models import FluxChoice, Photometric
from diffhci.pipeline.inputs import numbers
from diffhci.pipeline.observed import Observed
from diffhci.pipeline.posterior import Posterior
from diffhci.pipeline.reduce import checked_frames, reduce
from diffhci.pipeline.reduction import Reduction
from diffhci.pipeline.result import AbstractResult, Record, log
from diffhci.pipeline.search import search
from diffhci.pipeline.search_result import Search
from diffhci.pipeline.starting import search_space
from diffhci.report import page
from diffhci.stacking.epochs import epoch_dates

_REDUCE_OPTIONS = set(inspect.signature(reduce).parameters) - {
    "science", "star", "teff_k", "mags", "spectrum", "seed", "out", "overwrite",
}  # fmt: skip
_NOISE_ABOVE = 0.1


@dataclasses.dataclass(frozen=True, repr=False)
class Run(AbstractResult):
    """``reductions`` are keyed by their epoch's number in the file, from 1.

    ``search`` is None with maps of fewer than two dates.
    """

    name: str
    reductions: dict[int, Reduction]
    search: Search | None
    posterior: Posterior
    record: Record

    def title(self) -> str:
        return f"diffhci: {self.name}"

    def headline(self) -> str:
        return " ".join(part.headline() for part in self._joint())

    def plot(self) -> Figure:
        return self._joint()[-1].plot()

    def sections(self) -> list[page.Section]:
        sections = [section for part in self._joint() for section in part.sections()]
        for number, reduction in self.reductions.items():
            blocks = [block for section in reduction.sections() for block in section.blocks]
            sections.append(page.Section(f"Epoch {number}", [page.paragraph(reduction.headline()), *blocks]))
        return sections

    def write_files(self, folder: Path) -> None:
        for number, reduction in self.reductions.items():
            (folder / f"epoch-{number}").mkdir()
            reduction.write_files(folder / f"epoch-{number}")
            reduction.write_summary(folder / f"epoch-{number}")
        for part in self._joint():
            part.write_files(folder)

    def _joint(self) -> list[AbstractResult]:
        return [part for part in (self.search, self.posterior) if part is not None]


def run(system: PathLike, *, seed: int = 0, out: PathLike | None = None, overwrite: bool = False) -> Run:
    """Reduce, search and fit all that a ``SYSTEM.toml`` lists. Where no planet is found, the fit gives upper limits."""
    check_destination(out, overwrite=overwrite)
    with jax.enable_x64(True):
        spec, record = read_system(system, _REDUCE_OPTIONS), Record("run", seed)
        space = _checked_priors(spec)
    record.add_inputs([system, *(epoch.get(key) for epoch in spec.epochs for key in ("map", "limits"))])
    numbered = [(number, dict(epoch)) for number, epoch in enumerate(spec.epochs, 1)]
    norths = {
        n: [*numbers(e.pop("north_deg"), "north_deg", [1, 2], "an angle, or [mean, sigma]"), 0.0][:2]
        for n, e in numbered
        if "north_deg" in e
    }
    limits = [read_limits(epoch.pop("limits"), **epoch) for _, epoch in numbered if "limits" in epoch]
    by_number = {number: read_map(epoch["map"]) for number, epoch in numbered if "map" in epoch}

    wanted = [number for number, epoch in numbered if epoch.pop("pixels", False)]
    if any(norths.get(number, [0])[0] for number in wanted):
        raise InputError(f"In {system}, an epoch that is fitted through its pixels cannot be turned by north_deg.")
    to_reduce, reductions = {number: epoch for number, epoch in numbered if "science" in epoch}, {}
    for number, epoch in to_reduce.items():  # a fault in the last epoch must not cost the reductions before it
        with _naming_epoch(number, system):
            layout = FrameOptions(**{field.name: epoch.get(field.name) for field in dataclasses.fields(FrameOptions)})
            frames, _ = checked_frames(epoch["science"], epoch.get("reference", []), layout, epoch.get("method"))
            if number in wanted and not (frames.instrument and epoch.get("method", "flip") == "flip"):
                raise InputError("pixels needs the method flip.")
            if np.isnan(frames.epoch_mjd).any():
                raise InputError("The frames have no date. Give the epoch an mjd.")
    for number, epoch in to_reduce.items():
        with _naming_epoch(number, system):
            reductions[number] = reduce(**epoch, star=spec.star, seed=seed + number)
        _absorb(record, f"epoch {number}", reductions[number])
        by_number[number] = dataclasses.replace(reductions[number].map, name=f"epoch {number}")
    pixels = {number: reductions[number].pixels() for number in wanted}
    maps = [_with_north(m, *norths[n]) if n in norths else m for n, m in sorted(by_number.items())]

    found = None
    if len(maps) > 1 and len(epoch_dates(maps)[0]) > 1:
        motion = {key: value for key, value in spec.host.items() if key in ("radec_deg", "proper_motion_mas_yr")}
        # Other data may well show a planet that the maps cannot.
        with contextlib.suppress(InputError) if spec.measured else contextlib.nullcontext():
            seen = search_space(maps, space)
            star: dict[str, Any] = {"mass_msun": seen.mtot_msun, "parallax_mas": seen.parallax_mas}
            found = search(maps, **star, **motion, sma_au=seen.sma_range_au * [1, 1.0001], seed=seed)
            _absorb(record, "search", found)
    options = spec.host | spec.measured | spec.options
    options |= {"evolution": Photometric(**options["evolution"])} if "evolution" in options else {}
    images = [pixels[n].with_map(m) if n in pixels else m for n, m in zip(sorted(by_number), maps, strict=True)]
    checkpoint = out and Path(out) / "checkpoint.npz"
    start = found.tracks[0] if found and not spec.measured and _is_free(spec) else None
    posterior = fit(images, limits=limits, start=start, seed=seed, checkpoint=checkpoint, **options)
    _absorb(record, "fit", posterior)
    if found and found.false_alarm_probs()[0] > _NOISE_ABOVE and not (spec.measured or posterior.undetected()):
        record.warn(
            "The search takes the best track for noise, which the fit's Bayes factor does not. Trust the search."
        )
    result = Run(spec.name, reductions, found, posterior, record)
    if out is not None:
        result.save(out, overwrite=overwrite)
        (Path(out) / "checkpoint.npz").unlink(missing_ok=True)
    return result


def _checked_priors(spec: System) -> dict[str, np.ndarray]:
    """Read the tables and check the priors, before any reduction. Gives draws of what a search needs."""
    with warnings.catch_warnings(action="ignore"):  # the fit gives them
        observed = Observed.of(read_terms(Record("run", 0), **spec.measured))
    given = spec.options["priors"]
    priors = fit_priors.planet_priors(fit_priors.planet_names(None, given, observed), given, None)
    fit_priors.instrument_priors(spec.options["instruments"], observed)
    grid = Photometric(**spec.options["evolution"]) if "evolution" in spec.options else None
    if grid is not None and "age_myr" not in spec.host:
        raise InputError("[evolution] needs age_myr in [star].")
    age = {"age_myr": fit_priors.star_prior(spec.host["age_myr"], "age_myr")} if grid else {}
    FluxChoice(spec.options.get("flux_model", "evolution" if grid else "auto"), observed, grid).check(priors, age)
    mass, parallax = (fit_priors.star_prior(spec.host[name], name) for name in ("mass_msun", "parallax_mas"))
    sizes = np.concatenate(
        [fit_priors.prior_draws(own.get("sma_au", dist.LogUniform(*DEFAULT_SMA_AU))) for own in priors.values()]
    )
    return {
        "sma_au": sizes,
        "mtot_msun": fit_priors.prior_draws(mass),
        "parallax_mas": fit_priors.prior_draws(parallax),
    }


def _is_free(spec: System) -> bool:
    """Whether the search's tracks suit the fit, as they do unless a prior bears on an angle or fixes an element."""
    priors = [item for own in spec.options["priors"].values() for item in own.items()]
    return not any(name in ELEMENTS[2:6] or isinstance(prior, float) for name, prior in priors)


@contextlib.contextmanager
def _naming_epoch(number: int, system: PathLike) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Epoch {number} of {system}: {error}") from error


def _with_north(likelihood: LikelihoodMap, offset_deg: float, sigma_deg: float) -> LikelihoodMap:
    alignment = dataclasses.replace(likelihood.alignment, north_deg=sigma_deg)
    return dataclasses.replace(likelihood.turned(offset_deg) if offset_deg else likelihood, alignment=alignment)


def _absorb(record: Record, step: str, result: AbstractResult) -> None:
    """Add one step's record to the run's."""
    log.info("%s: %s", step.capitalize(), result.headline())
    record.settings[step], record.diagnostics[step] = result.record.settings, result.record.diagnostics
    record.input_sha256 |= result.record.input_sha256
    record.timings_s[step] = round(sum(result.record.timings_s.values()), 2)
    record.warnings += [f"{step.capitalize()}: {warning}" for warning in result.record.warnings]
