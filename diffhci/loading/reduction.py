"""A saved reduction: what its files hold, and the way back to the data that it was made from."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.table import Table

from diffhci.core.device import on_host
from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.limits import LimitMap
from diffhci.io.fits_file import existing_file
from diffhci.io.store.detector import read_detector
from diffhci.io.store.folder import as_path
from diffhci.io.store.maps import read_map
from diffhci.io.store.objects import read_objects
from diffhci.loading.files import load_file, read_result_table
from diffhci.pipeline.epoch.arguments import keywords_of
from diffhci.pipeline.epoch.engine import AbstractEngine, AbstractProducts, EpochFindings
from diffhci.pipeline.epoch.limit_options import LimitOptions
from diffhci.pipeline.epoch.reduction import Reduction
from diffhci.pipeline.epoch.reduction_files import EXTENDED, REDUCTION_STATE, SCORE
from diffhci.pipeline.file_result import TableResult
from diffhci.pipeline.reduce import reduce
from diffhci.pipeline.result import Record, checksum, loaded, log

# Another processor rounds differently, and an iterative fit then ends a little elsewhere.
_SAME_SIGMAS, _SAME_SHARE = 1.0, 0.1
_CANNOT = "This needs the data behind a loaded reduction, but "


def load_reduction(folder: Path, summary: Mapping[str, Any], files: dict[str, bytes]) -> Reduction:
    """Open a folder that ``reduce`` saved."""
    state = {"arguments": "it was saved without the arguments of reduce"} | read_objects(folder / REDUCTION_STATE)
    likelihood = read_map(folder / ("combined.fits" if state["spectral"] else "likelihood.fits"))
    nulls = state["nulls"] and TableResult("Nulls", read_result_table(folder / "nulls.ecsv"), state["nulls"])
    findings = EpochFindings(
        dataclasses.replace(likelihood, name=state["name"]), state["candidates"], drift=state["drift"], nulls=nulls
    )
    if EXTENDED in summary["files"]:
        findings = findings._replace(extended=read_objects(folder / EXTENDED))
    if SCORE in summary["files"]:
        score = np.array(fits.getdata(existing_file(folder / SCORE)), float)
        findings = findings._replace(score=score, detector=read_detector(folder))
    state |= {"table": read_result_table(folder / "candidates.ecsv"), "limits": load_file(folder / "limits.fits").map}
    record = Record.of(summary)
    products = SavedProducts(findings, state, record.input_sha256)
    return loaded(Reduction(products, record, state["limit_options"], state["arguments"]), files, table=state["table"])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SavedProducts(AbstractProducts):
    """The contents of a reduction's folder, with the ``checksums`` of its inputs."""

    saved: EpochFindings
    state: Mapping[str, Any]
    checksums: Mapping[str, str]

    @property
    def findings(self) -> EpochFindings:
        return self.saved

    @functools.cached_property
    def engine(self) -> AbstractEngine:
        """The same reduction, made again from inputs that have not changed."""
        if isinstance(arguments := self.state["arguments"], str):
            raise InputError(f"{_CANNOT}{arguments}. Reduce the data again.")
        folder = self._folder_of_inputs(Path(arguments["folder"]))
        log.info("Reducing the inputs again, as this needs their pixels.")
        trained: dict[str, Any] = {"method": None, "detector": self.saved.detector} if self.saved.detector else {}
        try:
            with on_host():
                again = reduce(**keywords_of(arguments["keywords"], folder) | trained)
        except InputError as error:
            raise InputError(f"{_CANNOT}its inputs no longer reduce as they did. {error}") from error
        for path in (path for path, own in again.record.input_sha256.items() if own not in self.checksums.values()):
            raise InputError(f"{_CANNOT}{path} has since joined its inputs. Move it away, or reduce the data again.")
        if not _same(self.saved.map, again.map):
            raise InputError(
                f"{_CANNOT}its inputs now give another map. They were changed in memory, or this version of diffhci "
                "treats them differently. Reduce the data again."
            )
        return again.products.engine

    def _folder_of_inputs(self, first: Path) -> Path:
        """Return the folder in which ``reduce`` ran, or the current one if the inputs have moved there with it."""
        faults = {}
        for folder in (first, Path.cwd()):
            paths = {folder / as_path(name): own for name, own in self.checksums.items()}
            changed = (path for path, own in paths.items() if not path.is_file() or checksum(path) != own)
            if (path := next(changed, None)) is None:
                return folder
            faults[path.is_file()] = path
        fault = f"{faults[True]} has changed" if True in faults else f"{faults[False]} is missing"
        raise InputError(f"{_CANNOT}{fault}. Put the file back, or reduce the data again.")

    def table(self) -> Table:
        return self.state["table"].copy()

    def limits(self, options: LimitOptions, subtract: Sequence[Any]) -> LimitMap:
        def meaning(own: LimitOptions) -> tuple[Any, ...]:
            return own.completeness, own.false_alarm_prob, own.count, own.count and own.seed

        if subtract or meaning(options) != meaning(self.state["limit_options"]):
            return self.engine.limits(options, subtract)
        return self.state["limits"]

    def scatter(self) -> LimitMap:
        return self.state["scatter"]

    def plotted(self) -> tuple[Frames | None, np.ndarray | None]:
        return self.state["plotted"]


def _same(first: LikelihoodMap, second: LikelihoodMap) -> bool:
    """Return whether two maps agree in their fluxes and errors, wherever both saw anything."""
    if first.flux.shape != second.flux.shape:
        return False
    apart = np.abs(first.flux - second.flux) > _SAME_SIGMAS * first.sigma + _SAME_SHARE * np.abs(first.flux)
    return not apart.any() and bool(np.nanmedian(np.abs(second.sigma / first.sigma - 1)) < _SAME_SHARE)
