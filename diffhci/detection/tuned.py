"""A way of removing starlight, set up for one set of pixels, and the fit of bright sources through it."""

import abc
from typing import Any, NamedTuple

import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.radial import radial_scatter
from diffhci.core.spline import filled_at
from diffhci.detection import throughput as losses
from diffhci.detection.candidates import TEMPLATE_ERROR
from diffhci.detection.extended import extent, is_extended
from diffhci.detection.field import Field
from diffhci.detection.matched_filter import MatchedFilter
from diffhci.detection.method import Method
from diffhci.detection.sources import Sources, fit_sources, peak_offset, without_sources
from diffhci.detection.weights import pixel_weights

MAX_BRIGHT = 12
_BRIGHT_SNR, _FADED_SNR = 4.7, 3.0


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
        field, converged, fitted = self.matched.field, True, not len(sources)
        extended, known = np.zeros(field.grid.shape, bool), len(sources)
        while True:
            if not fitted:
                noise = self.at(self.scatter(self.matched.snr(self.residual)), sources[:, 1:])
                sources, self.residual, converged = fit_sources(self.subtract, self.matched, sources, noise)
            snr, fitted = self.matched.snr(self.residual), True
            scatter = self.scatter(snr)
            if known:  # a source that was only the echo of something that has been modelled since
                faded = np.flatnonzero(
                    sources[:, 0] * self.at(np.sqrt(self.matched.a) / scatter, sources[:, 1:]) < _FADED_SNR
                )
                sources, known = np.delete(sources, faded, axis=0), 0
                if faded.size:
                    self.residual, fitted = np.asarray(self.subtract(without_sources(field, sources))), not len(sources)
                    continue
            standing_out = snr / scatter / np.hypot(1, self.doubt(sources, scatter))
            new = np.where(extended, np.nan, standing_out)
            for source in sources:
                new[np.linalg.norm(field.grid.offsets_mas() - source[1:], axis=-1) < field.response.fwhm_mas] = np.nan
            if len(sources) == MAX_BRIGHT or not np.any(new > _BRIGHT_SNR):
                return SourceFit(sources, extended, converged)
            # The brightest first: in the raw map a side lobe can never outshine its own source.
            index = int(np.nanargmax(np.where(new > 0.7 * _BRIGHT_SNR, snr, np.nan)))
            offset_mas = peak_offset(snr, field, index)
            left = (snr - self.at(snr, offset_mas) * self.pattern(offset_mas)) / scatter
            if is_extended(left, field, offset_mas, standing_out.flat[index]):
                extended |= extent(standing_out, field, index)
            else:
                flux = self.at(snr / np.sqrt(self.matched.a), offset_mas)
                sources, fitted = np.vstack([sources, [flux, *offset_mas]]), False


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
