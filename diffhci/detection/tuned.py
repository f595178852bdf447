"""A way of removing starlight, set up for one set of pixels, and the fit of bright sources through it."""

import abc
import functools
from typing import Any, NamedTuple

import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.radial import radial_scatter
from diffhci.core.sky import offset_from_polar, polar_from_offset
from diffhci.core.spline import filled_at
from diffhci.detection import throughput as losses
from diffhci.detection.candidates import TEMPLATE_ERROR
from diffhci.detection.extended import extent, is_extended
from diffhci.detection.field import Field
from diffhci.detection.matched_filter import MatchedFilter
from diffhci.detection.method import Method
from diffhci.detection.outskirts import Outskirts
from diffhci.detection.sources import Sources, fit_sources, peak_offset, without_sources
from diffhci.detection.weights import pixel_weights

MAX_BRIGHT = 12
_BRIGHT_SNR, _FADED_SNR, _OUTSIDE_SNR = 4.7, 3.0, 8.0


class SourceFit(NamedTuple):
    """``extended`` marks the positions on the sky grid that hold light which is no point source."""

    sources: Sources
    extended: np.ndarray
    converged: bool


class AbstractTuned(abc.ABC):
    """A way of removing starlight, ready to use.

    Attributes:
        residual: That of the pixels it was set up for, and after :meth:`fit`, of the frames less the sources.
        model_dof: How many independent samples of a ring's noise the filter's own errors are worth.
    """

    matched: MatchedFilter
    residual: np.ndarray
    model_dof = 0.0

    @abc.abstractmethod
    def subtract(self, data: Any) -> Any:
        """The residual frames of other pixels, with the same settings."""

    @abc.abstractmethod
    def throughput(self, data: np.ndarray) -> np.ndarray:
        """The filter's ``b / a`` for a faint planet of unit flux in ``data``, at each position."""

    @abc.abstractmethod
    def cleaned(self) -> np.ndarray:
        """The residual frames as they are shown."""

    def at(self, plane: np.ndarray, offset_mas: np.ndarray) -> np.ndarray:
        return filled_at(plane, self.matched.field.grid.pixel(offset_mas))

    def scatter(self, snr: np.ndarray) -> np.ndarray:
        """The local noise of a raw S/N map, by a median that bright sources cannot inflate."""
        field = self.matched.field
        return radial_scatter(snr, field.grid.separations_mas(), 1.5 * field.response.fwhm_mas)

    def pattern(self, offset_mas: np.ndarray) -> np.ndarray:
        """A source's S/N map, relative to its own S/N. The peak is at the source, and is one."""
        snr = self.matched.snr(self.matched.field.planets(offset_mas[None], np.ones(1)))
        return np.nan_to_num(snr / self.at(snr, offset_mas))

    def doubt(self, sources: Sources, scatter: np.ndarray) -> np.ndarray:
        """The S/N that errors in the sources' templates could leave at each position."""
        snr = self.matched.snr(self.matched.field.planets(sources[:, 1:], sources[:, 0]))
        return TEMPLATE_ERROR * np.abs(snr) / scatter

    def fit(self, sources: Sources) -> SourceFit:
        """Fit known sources, then add any other bright one, in turn. Extended light is left in the frames."""
        extended = np.zeros(self.matched.field.grid.shape, bool)
        sources, converged = self._refit(sources)
        # A source may have been only the echo of something that has been modelled since.
        if len(sources) and (faded := self._own_snr(sources) < _FADED_SNR).any():
            self.residual = np.asarray(self.subtract(without_sources(self.matched.field, sources[~faded])))
            sources, converged = self._refit(sources[~faded])
        while len(sources) < MAX_BRIGHT and (source := self._next_source(sources, extended)) is not None:
            sources, converged = self._refit(np.vstack([sources, source]))
        return SourceFit(sources, extended, converged)

    @functools.cached_property
    def _outskirts(self) -> Outskirts:
        return Outskirts(self.matched)

    def _noise_at(self, sources: Sources) -> np.ndarray:
        """The scatter of the raw S/N there, or for a source outside the field, at its edge."""
        sep_mas, pa_deg = polar_from_offset(sources[:, 1:])
        inside_mas = offset_from_polar(np.minimum(sep_mas, self.matched.field.outer_mas), pa_deg)
        return self.at(self.scatter(self.matched.snr(self.residual)), inside_mas)

    def _own_snr(self, sources: Sources) -> np.ndarray:
        information = [self.matched.normal_equations(source[None, 1:])[0][0, 0] for source in sources]
        return sources[:, 0] * np.sqrt(information) / self._noise_at(sources)

    def _refit(self, sources: Sources) -> tuple[Sources, bool]:
        if not len(sources):
            return sources, True
        sources, self.residual, converged = fit_sources(self.subtract, self.matched, sources, self._noise_at(sources))
        return sources, converged

    def _next_source(self, sources: Sources, extended: np.ndarray) -> np.ndarray | None:
        """The brightest new point source, if any stands out. Extended light on the way is marked in ``extended``."""
        field, snr = self.matched.field, self.matched.snr(self.residual)
        scatter = self.scatter(snr)
        standing_out = snr / scatter / np.hypot(1, self.doubt(sources, scatter))
        steps_mas = field.grid.offsets_mas()[..., None, :] - sources[:, 1:]
        apart = np.linalg.norm(steps_mas, axis=-1)
        new = np.where(np.all(apart >= field.response.fwhm_mas, axis=-1), standing_out, np.nan)
        while True:
            # The brightest first: in the raw map a side lobe can never outshine its own source.
            contenders = np.where(~extended & (new > 0.7 * _BRIGHT_SNR), snr, 0)
            if field.frames.instrument and not extended.any():
                peak, source = self._outskirts.brightest(self.residual, sources[:, 1:])
                if peak > max(0.9 * contenders.max(), _OUTSIDE_SNR * self._noise_at(source[None])[0]):
                    return source
            if not np.any(~extended & (new > _BRIGHT_SNR)):
                return None
            index = int(np.argmax(contenders))
            offset_mas = peak_offset(snr, field, index)
            left = (snr - self.at(snr, offset_mas) * self.pattern(offset_mas)) / scatter
            if not is_extended(left, field, offset_mas, standing_out.flat[index]):
                return np.array([self.at(snr / np.sqrt(self.matched.a), offset_mas), *offset_mas])
            extended |= extent(standing_out, field, index)


class TunedSubtraction(AbstractTuned):
    """A method at the strength that sees deepest in ``data``, with the filter for its residuals.

    Attributes:
        probe_snr: The S/N of injected planets at each of the method's strengths.
    """

    def __init__(self, method: Method, field: Field, rng: np.random.Generator, data: np.ndarray) -> None:
        def filter_at(strength: int) -> MatchedFilter:
            residual = np.asarray(residuals(strength))
            if not np.any(np.abs(residual) > 1e-6 * np.abs(data)):
                raise InputError("Nothing is left after subtraction, not even noise. Is a frame its own reference?")
            return MatchedFilter(field, pixel_weights(field, data, residual))

        residuals, strengths = method(data), method.strengths
        self.method, self.strength, self.probe_snr, self._rng = method, strengths[len(strengths) // 2], {}, rng
        if len(strengths) > 1:
            self.probe_snr = losses.track_probes(method, data, residuals, filter_at(self.strength), rng)
            self.strength = max(self.probe_snr, key=self.probe_snr.__getitem__)
        self.residual = np.asarray(residuals(self.strength))
        self.matched = filter_at(self.strength)

    def subtract(self, data: Any) -> Any:
        return self.method(data)(self.strength)

    def throughput(self, data: np.ndarray) -> np.ndarray:
        if self.method.smooth:
            return losses.linear_throughput(self.subtract, data, self.matched)
        return losses.injected_throughput(self.subtract, data, self.residual, self.matched, self._rng)

    def cleaned(self) -> np.ndarray:
        return self.residual
