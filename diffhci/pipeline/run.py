"""``run``: every epoch of a system reduced, searched, sampled and reported."""

import contextlib
import dataclasses
import inspect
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
from diffhci.io.folder import PathLike, check_destination
from diffhci.io.frames import FrameOptions
from diffhci.io.limits import read_limits
from diffhci.io.maps import read_map
from diffhci.io.system import read_system
from diffhci.pipeline.fit import fit
from diffhci.pipeline.inputs import mean_and_sigma, numbers
from diffhci.pipeline.posterior import Posterior
from diffhci.pipeline.reduce import checked_frames, reduce
from diffhci.pipeline.reduction import Reduction
from diffhci.pipeline.result import AbstractResult, Record, log
from diffhci.pipeline.sample import search_space
from diffhci.pipeline.search import search
from diffhci.pipeline.search_result import Search
from diffhci.report import page
from diffhci.stacking.epochs import epoch_dates

_REDUCE_OPTIONS = set(inspect.signature(reduce).parameters) - {
    "science", "star", "teff_k", "mags", "spectrum", "seed", "out", "overwrite",
}  # fmt: skip
_WORTH_FITTING = 0.1


@dataclasses.dataclass(frozen=True, repr=False)
class Run(AbstractResult):
    """``reductions`` are keyed by their epoch's number in the file, from 1.

    ``search`` is None with maps of fewer than two dates, and ``posterior`` is None where the search found only noise.
    """

    name: str
    reductions: dict[int, Reduction]
    search: Search | None
    posterior: Posterior | None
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
    """Reduce, search and fit all that a ``SYSTEM.toml`` lists.

    An orbit is fitted unless the best track's false-alarm probability is above 10%.
    """
    check_destination(out, overwrite=overwrite)
    spec, record = read_system(system, _REDUCE_OPTIONS), Record("run", seed)
    star: dict[str, Any] = {name: mean_and_sigma(getattr(spec, name), name) for name in ("mass_msun", "parallax_mas")}
    record.add_inputs([system, *(epoch.get(key) for epoch in spec.epochs for key in ("map", "limits"))])
    numbered = [(number, dict(epoch)) for number, epoch in enumerate(spec.epochs, 1)]
    norths = {
        n: numbers(e.pop("north_deg"), "north_deg", [2], "[mean, sigma]") for n, e in numbered if "north_deg" in e
    }
    limits = [read_limits(epoch.pop("limits"), **epoch) for _, epoch in numbered if "limits" in epoch]
    by_number = {number: read_map(epoch["map"]) for number, epoch in numbered if "map" in epoch}

    to_reduce, reductions = {number: epoch for number, epoch in numbered if "science" in epoch}, {}
    for number, epoch in to_reduce.items():  # a fault in the last epoch must not cost the reductions before it
        with _naming_epoch(number, system):
            options = FrameOptions(**{field.name: epoch.get(field.name) for field in dataclasses.fields(FrameOptions)})
            frames, _ = checked_frames(epoch["science"], epoch.get("reference", []), options, epoch.get("method"))
            if np.isnan(frames.epoch_mjd).any():
                raise InputError("The frames have no date. Give the epoch an mjd.")
    for number, epoch in to_reduce.items():
        with _naming_epoch(number, system):
            reductions[number] = reduce(**epoch, star=spec.star, seed=seed + number)
        _absorb(record, f"epoch {number}", reductions[number])
        by_number[number] = dataclasses.replace(reductions[number].map, name=f"epoch {number}")
    maps = [_with_north(m, *norths[n]) if n in norths else m for n, m in sorted(by_number.items())]

    found = posterior = None
    if len(epoch_dates(maps)[0]) > 1:
        with jax.enable_x64(True):
            sma_prior = spec.priors.get("sma_au", dist.LogUniform(*DEFAULT_SMA_AU))
            fixed = {"mtot_msun": star["mass_msun"][0], "parallax_mas": star["parallax_mas"][0], "sma_au": sma_prior}
            low, high = search_space(maps, fixed).sma_range_au
        found = search(maps, **star, **spec.motion, sma_au=(low, high * 1.0001), seed=seed)
        _absorb(record, "search", found)
    if found is None or found.false_alarm_probs()[0] < _WORTH_FITTING:
        known: dict[str, Any] = {**star, "priors": spec.priors, "start": found and found.tracks[0]}
        posterior = fit(maps, limits=limits, seed=seed, **known)
        _absorb(record, "fit", posterior)
    else:
        record.warn("No orbit was fitted, since the best track is probably noise.")
    result = Run(spec.name, reductions, found, posterior, record)
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result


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
