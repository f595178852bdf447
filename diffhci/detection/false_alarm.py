"""The chance that noise reaches a given significance anywhere in a map."""

import dataclasses
import math
from typing import Self

import numpy as np
from scipy import optimize, special

from diffhci.core.likelihood_map import LikelihoodMap

DETECTED_BELOW = 0.01


@dataclasses.dataclass(frozen=True)
class FieldTrials:
    """A map's area and edge, in units of its own correlation length.

    They give the expected number of separate regions above a level, for a smooth Gaussian field
    (Worsley et al. 1996, Hum. Brain Mapp. 4, 58). Counting apertures instead gives several times too few.
    """

    area: float
    edge: float

    @classmethod
    def of(cls, empty: LikelihoodMap) -> Self:
        """From a map whose bright sources have been subtracted."""
        z, seen = empty.significance, empty.seen
        halved = np.mean([np.nanmean(np.diff(z, axis=axis) ** 2) for axis in (0, 1)]) / (2 * np.nanmean(z**2))
        roughness = -2 * math.log(max(1 - halved, 0.1))  # variance of the slope, for a Gaussian correlation
        steps = sum(np.count_nonzero(np.diff(np.pad(seen, 1), axis=axis)) for axis in (0, 1))
        return cls(roughness * int(seen.sum()), math.sqrt(roughness) * steps * math.pi / 4)

    def false_alarm_prob(self, significance: float) -> float:
        z = max(significance, 1.0)
        regions = (self.area * z / (2 * math.pi) ** 1.5 + self.edge / (4 * math.pi)) * math.exp(-(z**2) / 2)
        return -math.expm1(-regions - special.ndtr(-z))

    def threshold(self, false_alarm_prob: float) -> float:
        """The significance that noise passes somewhere with this probability."""
        return optimize.brentq(lambda z: self.false_alarm_prob(z) - false_alarm_prob, 1, 38)
