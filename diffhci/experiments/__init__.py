"""The experiments of the FLIP paper, "Imaging exoplanets below the telescope stability limit".

All give depths of one kind: five times the rms, round a ring, of the throughput-corrected flux, in Jy.
"""

from diffhci.experiments.floor import noise_floor
from diffhci.experiments.stability import stability_limit

__all__ = ["noise_floor", "stability_limit"]
