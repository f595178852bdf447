"""What a ``Reduction`` asks of the data behind it, whether those are frames, fringes or a saved folder."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from astropy.table import Table

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.limits import LimitMap
from diffhci.core.source import Source
from diffhci.detection.candidates import Candidate, candidate_columns
from diffhci.detection.channel_maps import ChannelMaps
from diffhci.flip.drift import Drift
from diffhci.io.tables.files import result_table
from diffhci.learned.detector import Detector
from diffhci.pipeline.epoch.extended_light import ExtendedLight
from diffhci.pipeline.epoch.free_flux import FreeFlux
from diffhci.pipeline.epoch.limit_options import LimitOptions
from diffhci.pipeline.epoch.measurement import Measurement
from diffhci.pipeline.result import Record
from diffhci.report import page

if TYPE_CHECKING:
    from diffhci.pipeline.epoch.frame_engine import FrameEngine
    from diffhci.pipeline.epoch.reduction import Reduction


class Origin(NamedTuple):
    """The variant that gave a candidate. All the variants give ``trials`` times more false alarms than it alone."""

    label: str
    reduction: "Reduction"
    candidate: Candidate
    trials: float


class EpochFindings(NamedTuple):
    """The findings of a reduction. The fields are the attributes of ``Reduction`` that have these names."""

    map: LikelihoodMap
    candidates: list[Candidate]
    score: np.ndarray | None = None
    detector: Detector | None = None
    drift: Drift | None = None
    nulls: Any = None
    extended: ExtendedLight | None = None


class AbstractProducts(abc.ABC):
    """The source of all that a reduction saves: an engine computes it, and a saved folder holds it."""

    @property
    @abc.abstractmethod
    def findings(self) -> EpochFindings:
        """The map, the candidates, and what only some methods add."""

    @property
    @abc.abstractmethod
    def engine(self) -> AbstractEngine:
        """The data, and the model that was fitted to them."""

    @abc.abstractmethod
    def table(self) -> Table:
        """Return the candidates' table."""

    @abc.abstractmethod
    def limits(self, options: LimitOptions, subtract: Sequence[Any]) -> LimitMap:
        """Return the limits with this meaning, once the sources in ``subtract`` are out of the noise."""

    @abc.abstractmethod
    def scatter(self) -> LimitMap:
        """Return the residuals' standard deviation."""

    @abc.abstractmethod
    def plotted(self) -> tuple[Frames | None, np.ndarray | None]:
        """Return the first frame and the residual image, where there are any."""


class AbstractEngine(AbstractProducts):
    """The data of one epoch with the model that was fitted to them. The methods are those of ``Reduction``."""

    @property
    def engine(self) -> Self:
        return self

    @property
    @abc.abstractmethod
    def of_frames(self) -> "FrameEngine":
        """The engine itself, for the uses that need pixels."""

    @property
    @abc.abstractmethod
    def channels(self) -> ChannelMaps | None:
        """A map for each channel, if there are several."""

    @abc.abstractmethod
    def measure(self, candidate: Candidate, draws: int, seed: int) -> Measurement:
        """Draw from the posterior of one of the candidates."""

    @abc.abstractmethod
    def inject(self, sources: Sequence[Source], record: Record) -> Self:
        """Reduce the data again with sources added, and diagnose that in ``record``."""

    @abc.abstractmethod
    def sections(self, result: "Reduction") -> list[page.Section]:
        """Return the result's part of a report."""

    def free_flux(self) -> FreeFlux:
        """Return a nuller's planet, with a free flux in each channel."""
        raise InputError("free_flux needs the reduction of a nuller. For maps, search has the score free-flux.")

    def _table(self, more: Mapping[str, Any]) -> Table:
        """Return the candidates' table, with more columns at its end."""
        likelihood, candidates = self.findings[:2]
        columns = candidate_columns(candidates)
        if likelihood.star_flux is not None:
            columns["contrast"] = [candidate.flux / likelihood.star_flux for candidate in candidates]
        columns |= {"epoch_mjd": [likelihood.epoch_mjd] * len(candidates), "band": [likelihood.band] * len(candidates)}
        labels = {"flux_unit": likelihood.unit, "throughput_corrected": likelihood.throughput_corrected}
        return result_table(columns | dict(more), position_errors=likelihood.position_errors(), **labels)
