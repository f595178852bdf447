"""The result of ``fit`` and ``sample``."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import arviz
import jax
import numpy as np
import xarray
from astropy.table import Table
from matplotlib.figure import Figure

from diffhci.core.errors import InputError, unknown_name
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.inference.fold import folded
from diffhci.inference.nuts import Draws
from diffhci.inference.priors import ELEMENTS, site
from diffhci.io.folder import PathLike, staged_file
from diffhci.io.posterior import posterior_tree
from diffhci.orbits.orbit import REFERENCE_MJD, Orbit, period_days
from diffhci.pipeline.result import AbstractResult, Record
from diffhci.report import page, posterior_figures

MAX_R_HAT = 1.01
_ORBITS_DRAWN = 100
_MAX_PANELS = 9


@dataclasses.dataclass(frozen=True)
class Prediction:
    """Draws of a planet's (east, north) offset on one date."""

    epoch_mjd: float
    offsets_mas: np.ndarray

    def plot(self) -> Figure:
        return posterior_figures.prediction_figure(self.offsets_mas, self.epoch_mjd)


@dataclasses.dataclass(frozen=True, repr=False)
class Posterior(AbstractResult):
    """Draws shaped ``[chain, draw, ...]``, by name. They hold both mirror images of each orbit."""

    draws: Draws
    stats: Draws
    orbit_names: tuple[str, ...]
    maps: list[LikelihoodMap]
    record: Record

    def to_arviz(self) -> xarray.DataTree:
        return posterior_tree(self.draws, self.stats, settings=json.dumps(self.record.summary()["settings"]))

    @functools.cached_property
    def scalars(self) -> Draws:
        """Each variable that varies, one component at a time, with the mirror mode folded."""
        draws, columns = folded(self.draws, self.orbit_names), {}
        first = [site(name, element) for name in self.orbit_names for element in ELEMENTS[:6]]
        last = [site(name, element) for name in self.orbit_names for element in ELEMENTS[6:]]
        for name in [*first, *(name for name in draws if name not in first + last), *last]:
            for index in np.ndindex(draws[name].shape[2:]):
                values = draws[name][(..., *index)].astype(float)
                if np.ptp(values) > 0:
                    columns[name + (str(list(index)) if index else "")] = values
        return columns

    @functools.cached_property
    def summary(self) -> Table:
        """Quantiles, rank-normalised R-hat and bulk effective sample size, with the mirror mode folded."""
        rows = [
            (name, *np.quantile(values, [0.5, 0.16, 0.84, 0.005, 0.995]), arviz.rhat(values), arviz.ess(values))
            for name, values in self.scalars.items()
        ]
        return Table(rows=rows, names=("variable", "median", "16%", "84%", "0.5%", "99.5%", "r_hat", "ess_bulk"))

    def orbit(self, name: str | None = None) -> Orbit:
        """All the draws of one orbit, as flat arrays of elements."""
        if name is None and len(self.orbit_names) != 1:
            raise InputError(f"The model has {len(self.orbit_names)} orbits. Name one of {self.orbit_names}.")
        name = self.orbit_names[0] if name is None else name
        if name not in self.orbit_names:
            raise unknown_name("orbit", name, self.orbit_names)
        return Orbit(*(self.draws[site(name, element)].ravel() for element in ELEMENTS))

    def predict(self, epoch_mjd: float, name: str | None = None) -> Prediction:
        return Prediction(epoch_mjd, _offsets(self.orbit(name), np.array(float(epoch_mjd))))

    def headline(self) -> str:
        rows = [row for row in self.summary if re.search("sma_au$|ecc$|inc_deg$|flux", row["variable"])]
        values = (f"{r['variable']} {r['median']:.3g} ({r['16%']:.3g} to {r['84%']:.3g})" for r in rows or self.summary)
        return f"Medians and 68% intervals: {', '.join(values)}. R-hat is {self.summary['r_hat'].max():.3f}."

    def plot(self, name: str | None = None) -> Figure:
        """Orbits drawn from the posterior, on the sky and against time."""
        orbit = self.orbit(name)
        step = max(len(orbit.ecc) // _ORBITS_DRAWN, 1)
        few = jax.tree.map(lambda element: element[::step, None], orbit)
        dates = np.array(sorted(m.date() for m in self.maps))
        anomaly = np.linspace(0, 2 * np.pi, 200)
        phases = (anomaly - few.ecc * np.sin(anomaly)) / (2 * np.pi) + few.tau
        whole = _offsets(few, REFERENCE_MJD + phases * period_days(few.sma_au, few.mtot_msun))
        if not len(dates):
            return posterior_figures.sky_figure(whole, None, None)
        margin = max(np.ptp(dates) / 3, 180)
        span = np.linspace(dates[0] - margin, dates[-1] + margin, 150)
        at_epochs = _offsets(jax.tree.map(lambda element: element[:, None], orbit), dates)
        return posterior_figures.sky_figure(whole, (span, _offsets(few, span)), (dates, at_epochs))

    def corner(self) -> Figure:
        return posterior_figures.corner_figure(dict(list(self.scalars.items())[:_MAX_PANELS]))

    def sections(self) -> list[page.Section]:
        caption = "Orbits drawn from the posterior. Crosses span the 68% interval of the position at each epoch."
        blocks = [page.picture(self.plot(name), caption) for name in self.orbit_names]
        blocks += [
            page.table(self.summary, "The mirror image, with aop_deg and pan_deg both 180 degrees on, is folded in."),
            page.picture(self.corner(), "The posterior, with the mirror mode folded. Contours hold 68% and 95%."),
        ]
        traces = posterior_figures.trace_figure(dict(list(self.scalars.items())[:_MAX_PANELS]))
        checks = [page.facts(self.record.summary()["diagnostics"]), page.picture(traces, "Each chain has a colour.")]
        return [page.Section("Posterior", blocks), page.Section("Sampler diagnostics", checks)]

    def write_files(self, folder: Path) -> None:
        self.to_arviz().to_netcdf(folder / "posterior.nc", engine="h5netcdf")

    def save(self, out: PathLike, *, overwrite: bool = False) -> None:
        """To one ArviZ file if ``out`` ends in ``.nc``; otherwise to a folder, with the report."""
        if Path(out).suffix != ".nc":
            super().save(out, overwrite=overwrite)
            return
        with staged_file(out, overwrite=overwrite) as file:
            self.to_arviz().to_netcdf(file, engine="h5netcdf")


_jitted_offsets = jax.jit(Orbit.offset_mas)


def _offsets(orbit: Orbit, epoch_mjd: np.ndarray) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(_jitted_offsets(orbit, epoch_mjd))
