"""TRAP: each pixel's light curve less the principal light curves of pixels that its planet never crosses.

See Samland et al. (2021, A&A 646, A24). There each position has its own reference pixels; here each zone does, which
are clear of every planet that passes through it. Projecting the light curves out of the data and of the template
alike is their joint fit with the planet.
"""

import dataclasses
import functools

import numpy as np

from diffhci.core.checks import check_count
from diffhci.detection.choice import Subtractions
from diffhci.detection.extended.search import plainly_extended
from diffhci.detection.fitted_sequence import FittedSequence
from diffhci.detection.sequence import AdiSequence
from diffhci.detection.sources import KnownSources
from diffhci.speckles.each_channel import each_channel
from diffhci.speckles.keywords import RankKeywords
from diffhci.speckles.klip import KlipSubtraction
from diffhci.speckles.references import Protection
from diffhci.speckles.sequence_method import AbstractSubtractionMethod, Variant
from diffhci.speckles.zones import Zones

# The length of a zone; the distance beyond which a reference pixel is clear of a planet's core; and that within which
# it shares the zone's speckles.
_ARC_FWHM, _CLEAR_FWHM, _REACH_FWHM = 3.0, 0.95, 2.5
_BRIGHT_SNR = 7.0  # a source above this is taken out first, as it would enter other zones' references


@dataclasses.dataclass(frozen=True, kw_only=True)
class TRAP(RankKeywords[int], AbstractSubtractionMethod):
    """Remove from each pixel the principal light curves of pixels that its planet never crosses (``trap``).

    This is the temporal model of Samland et al. (2021), which suits little field rotation. It needs five frames or
    more, and takes no reference stars. Each channel is reduced by itself.

    Attributes:
        rank: The number of light curves. By default injected planets choose it.

    Examples:
        >>> result = dh.reduce(visit, method=dh.TRAP(rank=4))
    """

    def __post_init__(self) -> None:
        check_count(0, rank=self.rank)

    def variants(self, sequence: AdiSequence) -> list[Variant]:
        """Return the one variant, which reduces each channel by itself."""
        self.need_turning(sequence)
        return [each_channel(functools.partial(trap, rank=self.rank))]


def find_bright_sources(sequence: AdiSequence, rng: np.random.Generator) -> KnownSources:
    """Find and fit the sources above S/N 7 in a sequence by TRAP, which is linear in them."""
    choose = Subtractions(sequence, [each_channel(functools.partial(trap, rank=min(sequence.times // 4, 10)))])
    model = FittedSequence.of(choose, sequence, rng, KnownSources())
    model = model.fit_sources(np.zeros((0, 3)), _BRIGHT_SNR, plainly_extended).model
    return model.known.with_rows(model.sources[model.own_snr() > _BRIGHT_SNR]) if len(model.sources) else KnownSources()


def trap(sequence: AdiSequence, rank: int | None = None) -> KlipSubtraction:
    """Return TRAP's subtraction, which is KLIP with each zone's modes taken from nearby zones clear of its planets."""
    zones = Zones(sequence, 1.0, _ARC_FWHM)
    (inner, outer), (middles, halves) = zones.radii_px.T / sequence.fwhm_px, zones.azimuths.T
    gaps = np.maximum(inner - outer[:, None], inner[:, None] - outer)
    turns = abs(np.angle(np.exp(1j * (middles - middles[:, None])))) - halves - halves[:, None]
    radii = (inner + outer) / 2
    beyond_path = (turns - np.radians(sequence.turn_deg)) * np.minimum(radii, radii[:, None]) > _CLEAR_FWHM
    near = gaps < np.maximum(_REACH_FWHM, 1.3 * (outer - inner)[:, None])
    sources = near & ((gaps > _CLEAR_FWHM) | beyond_path)
    method = KlipSubtraction(zones, Protection(0.0, frozenset({"adi"})), rank, sources=sources.astype(np.float32))
    method.settings = {"zones": len(zones)}
    return method
