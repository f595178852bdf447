"""TRAP: each pixel's light curve less the principal light curves of pixels that its planet never crosses.

See Samland et al. (2021, A&A 646, A24). There each position has its own reference pixels; here each zone does, which
are clear of every planet that passes through it. Projecting the light curves out of the data and of the template
alike is their joint fit with the planet.
"""

import numpy as np

from diffhci.detection.sequence import Sequence
from diffhci.speckles.klip import Klip
from diffhci.speckles.references import Protection
from diffhci.speckles.zones import Zones

_ARC_FWHM, _CLEAR_FWHM, _REACH_FWHM = 3.0, 0.95, 2.5


def trap(sequence: Sequence, rank: int | None = None) -> Klip:
    zones = Zones(sequence, 1.0, _ARC_FWHM)
    (inner, outer), (middles, halves) = zones.radii_px.T / sequence.fwhm_px, zones.azimuths.T
    gaps = np.maximum(inner - outer[:, None], inner[:, None] - outer)
    turns = abs(np.angle(np.exp(1j * (middles - middles[:, None])))) - halves - halves[:, None]
    radii = (inner + outer) / 2
    beyond_path = (turns - np.radians(sequence.turn_deg)) * np.minimum(radii, radii[:, None]) > _CLEAR_FWHM
    near = gaps < np.maximum(_REACH_FWHM, 1.3 * (outer - inner)[:, None])
    sources = near & ((gaps > _CLEAR_FWHM) | beyond_path)
    method = Klip(zones, Protection(0.0, frozenset({"adi"})), rank, sources=sources.astype(np.float32))
    method.settings = {"zones": len(zones)}
    return method
