"""The contract between a method and all that follows it, and the search for bright sources through any method.

Fitting a method to some frames makes its choices, and gives an immutable model. Applying that model to pixels is a
pure function. Each step of the search returns a new model, of the frames less the sources that are known by then.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.radial import radial_scatter
from diffhci.core.spline import fill_from_nearest, filled_at
from diffhci.detection.field import Field
from diffhci.detection.sources import KnownSources, Sources, apart_from, peak_offset
from diffhci.stats.gaussian import StackNoise
from diffhci.stats.nulls import peaks

if TYPE_CHECKING:
    from diffhci.detection.apertures import ApertureCurve
    from diffhci.detection.candidates import Candidate
    from diffhci.detection.channel_maps import ChannelMaps
    from diffhci.detection.detect import Detection

MAX_BRIGHT = 60
"""The most sources that are fitted in the frames, which bounds the time."""

TEMPLATE_ERROR = 0.1
"""The share of a source's side lobes that may be left when its modelled image is subtracted."""

BRIGHT_SNR = 4.7
"""A peak above this is fitted in the frames. It is under the usual threshold, so that every detection is."""

FADED_SNR = 3.0
"""A fitted source that falls below this is put back."""

_APART_FWHM = 3.0  # peaks this far apart hardly disturb each other's fit
# Once this many sources are known, peaks of at least this share of the next one's S/N are fitted together with it. No
# side lobe is as high.
_CROWD, _ALIKE = 3, 0.5

type Learn = Callable[[KnownSources], AbstractFittedModel]
"""Fits a method to the frames less the sources that it is given."""


class SourceFit(NamedTuple):
    """The model of the frames less the bright sources. ``halted`` is whether the search stopped short of the last."""

    model: AbstractFittedModel
    converged: bool
    halted: bool = False


class SourceDraws(NamedTuple):
    """Draws from one source's posterior. With several channels, ``spectra`` has their wavelengths and fluxes."""

    fluxes: np.ndarray
    offsets_mas: np.ndarray
    spectra: tuple[np.ndarray, np.ndarray] | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AbstractFittedModel(abc.ABC):
    """A method with all its choices made, for one set of frames less some sources.

    Attributes:
        known: The sources that are out of the frames.
        a: The square of the raw S/N of a source of unit flux, before ``throughput``; NaN where none would show.
        smooth: Whether the derivative of :meth:`snr_of` is a faint planet's response.
        linear: Whether a planet near the threshold adds to the map in proportion to its flux.
        filter_throughput: The share of a planet that survives the filter itself, which ``a`` allows for.
        throughput: The share that survives the subtraction, once :meth:`with_throughput` has measured it.
        exact_template: Whether the errors of the template are left out, as they may be for injected planets.
        model_dof: How many independent samples of a ring's noise the filter's own errors are worth.
    """

    field: Field
    known: KnownSources
    a: np.ndarray
    smooth: bool
    linear: bool = False
    filter_throughput: Any = 1.0
    throughput: Any = None
    exact_template: bool = False

    model_dof: ClassVar[float] = 0.0

    @property
    @abc.abstractmethod
    def snr(self) -> np.ndarray:
        """The raw S/N of the frames less the known sources, before the noise is rescaled."""

    @abc.abstractmethod
    def snr_of(self, data: Any) -> Any:
        """Return the raw S/N of other pixels at every position, with all choices frozen. They may be overwritten.

        It is a pure function, which JAX can trace if the method is smooth. Where nothing is seen it is still finite.
        """

    @abc.abstractmethod
    def on(self, frames: Frames) -> Learn:
        """Return the way to fit other frames of this shape, with the same settings and throughput."""

    @abc.abstractmethod
    def without(self, sources: Sources) -> Self:
        """Return the model of the frames less these sources, in place of the known ones."""

    @abc.abstractmethod
    def refitted(self, sources: Sources) -> tuple[Self, bool]:
        """Move some sources until they leave nothing at their positions. Also return whether they settled."""

    @abc.abstractmethod
    def with_throughput(self) -> Self:
        """Return the model with its throughput measured in the frames less the known sources, unless it has one."""

    @abc.abstractmethod
    def image(self, light: np.ndarray) -> np.ndarray | None:
        """Return the residual image, if the method makes one, with frames of fitted light added in full."""

    @abc.abstractmethod
    def pattern(self, offset_mas: np.ndarray) -> np.ndarray:
        """Return a source's S/N map, relative to its own S/N."""

    @abc.abstractmethod
    def covariances(
        self, likelihood: LikelihoodMap, offset_mas: np.ndarray, flux: float, bright: Sources
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a source's covariance of flux, east and north from noise, and that from its template."""

    @abc.abstractmethod
    def draws(
        self, detection: "Detection", candidate: "Candidate", count: int, rng: np.random.Generator
    ) -> SourceDraws:
        """Draw from the posterior of a candidate, with the errors of the map's alignment added."""

    @abc.abstractmethod
    def own_snr(self) -> np.ndarray:
        """Return the S/N of each known source before any loss, even where the map leaves it out."""

    @abc.abstractmethod
    def _snr_of_sources(self, sources: Sources) -> np.ndarray:
        """Return the raw S/N map of these sources alone."""

    @property
    def sources(self) -> Sources:
        """The flux, east and north of each known source."""
        return self.known.rows

    @property
    def root_a(self) -> np.ndarray:
        """The square root of ``a``, with its nearest value where no source would show."""
        return fill_from_nearest(np.sqrt(self.a))

    def light(self, sources: Sources) -> np.ndarray:
        """Return frames that hold only these sources."""
        return self.field.planets(sources[:, 1:], sources[:, 0])

    def with_sources(self, sources: Sources) -> Frames:
        """Return the frames with these sources added."""
        light = self.light(sources)
        light += self.field.frames.data
        return self.field.frames.replace(data=light)

    def with_fitted_psf(self) -> KnownSources | None:
        """Return the known sources with the shape that they show, if the method should be set up again with it."""
        return None

    def excess_noise(self) -> Any:
        """Return the factor by which each position's noise passes its ring's, where the pixels themselves show that."""
        return 1.0

    def gentlest(self) -> AbstractFittedModel | None:
        """Return a model of the same frames that learns nothing from a bright disc, if this one may."""
        return None

    def report(self, diagnostics: dict[str, Any], warn: Callable[[str], None]) -> None:  # noqa: B027
        """Record what this kind of model has found out about the PSF and the sources, and warn of what matters."""

    def channel_maps(self, detection: "Detection") -> "ChannelMaps | None":
        """Return a calibrated map for each channel, if there are several."""
        return None

    def aperture_curve(self, rng: np.random.Generator) -> "ApertureCurve":
        """Return the classical contrast curve of the residual image."""
        raise InputError("aperture_curve needs the reduction of a sequence with a measured PSF.")

    def gaussian_model(self) -> tuple[np.ndarray, StackNoise]:
        """Return the frames less their expected starlight, and the covariance of what that leaves."""
        raise InputError("Only flip has a Gaussian model of whole frames. Use this term's own log_likelihood.")

    def at(self, plane: np.ndarray, offset_mas: np.ndarray) -> np.ndarray:
        """Interpolate a plane of the sky grid at some offsets."""
        return filled_at(plane, self.field.grid.pixel(offset_mas))

    def scatter(self, snr: np.ndarray) -> np.ndarray:
        """Return the local noise of a raw S/N map, by a median that bright sources cannot inflate."""
        field = self.field
        return radial_scatter(snr, field.grid.separations_mas(), 1.5 * field.response.fwhm_mas)

    def template_error(self, sources: Sources, scatter: np.ndarray) -> np.ndarray:
        """Return the S/N that errors in these sources' templates could leave at each position."""
        return TEMPLATE_ERROR * np.abs(self._snr_of_sources(sources)) / scatter

    def fit_sources(
        self, start: Sources, least_snr: float = BRIGHT_SNR, halt: Callable[[Self], bool] = lambda _: False
    ) -> SourceFit:
        """Fit some sources, and then add any other bright one in turn.

        Before each but the first two, ``halt`` is asked whether what is left should not be fitted as points at all.
        """
        model, converged = _unfaded(*self.refitted(start)) if len(start) else (self, True)
        while len(model.sources) < MAX_BRIGHT:
            knowing, source = model._next_source(least_snr)
            if source is None:
                break
            if len(model.sources) >= 2 and halt(model):
                return SourceFit(model, converged, halted=True)
            model, converged = knowing.refitted(np.vstack([model.sources, source, *model._peers(source)]))
        return SourceFit(*_unfaded(model, converged))

    def clear_peaks(self) -> Sources:
        """Return the point sources that stand out and apart. Fitting them at once is quicker than finding each."""
        field, snr = self.field, self.snr
        scatter, fwhm_mas = self.scatter(snr), field.response.fwhm_mas
        standing_out, found = np.where(field.seen, snr / scatter, np.nan), list[np.ndarray]()
        for value, yx in zip(*peaks(standing_out, _APART_FWHM * fwhm_mas / field.grid.pixel_scale_mas), strict=True):
            if value > BRIGHT_SNR and len(found) < MAX_BRIGHT:
                found.append(self._source_at(snr, int(np.ravel_multi_index(yx, snr.shape))))
        return np.reshape(found, (-1, 3))

    def _peers(self, source: np.ndarray) -> Sources:
        """In a crowded field, return the clear peaks that are about as bright as a new source, to fit with it."""
        if len(self.sources) < _CROWD:
            return self.sources[:0]
        snr, fwhm_mas, clear = self.snr, self.field.response.fwhm_mas, self.clear_peaks()
        others = apart_from(apart_from(clear, self.sources, fwhm_mas), source[None], _APART_FWHM * fwhm_mas)
        alike = self.at(snr, others[:, 1:]) > _ALIKE * self.at(snr, source[1:])
        return others[alike][: MAX_BRIGHT - len(self.sources) - 1]

    def _source_at(self, snr: np.ndarray, index: int) -> np.ndarray:
        offset_mas = peak_offset(snr, self.field.grid, index)
        return np.array([self.at(snr / np.sqrt(self.a), offset_mas), *offset_mas])

    def _outsider(self, least_snr: float) -> np.ndarray | None:
        """Return a new source outside the field that is brighter than this, for a PSF whose lobes would reach in."""
        return None

    def _next_source(self, least_snr: float) -> tuple[Self, np.ndarray | None]:
        """Return the model with what it has learnt of the brightest new peak, and its row if any stands out."""
        field, snr = self.field, self.snr
        scatter = self.scatter(snr)
        standing_out = snr / scatter / np.hypot(1, self.template_error(self.sources, scatter))
        apart = np.linalg.norm(field.grid.offsets_mas()[..., None, :] - self.sources[:, 1:], axis=-1)
        new = np.where(np.all(apart >= field.response.fwhm_mas, axis=-1), standing_out, np.nan)
        # The brightest first: in the raw map a side lobe can never outshine its own source.
        contenders = np.where(new > 0.7 * least_snr, snr, 0)
        if (source := self._outsider(0.9 * contenders.max())) is not None:
            return self, source
        return self, self._source_at(snr, int(np.argmax(contenders))) if np.any(new > least_snr) else None


def _unfaded[Model: AbstractFittedModel](model: Model, converged: bool) -> tuple[Model, bool]:
    """Put back any source that was only noise, or the echo of something that has been modelled since."""
    if not len(model.sources) or not (faded := model.own_snr() < FADED_SNR).any():
        return model, converged
    return (model.without(model.sources[:0]), True) if faded.all() else model.refitted(model.sources[~faded])
