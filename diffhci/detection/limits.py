"""Flux limits from a calibrated map."""

import numpy as np
from scipy import special

from diffhci.core.errors import InputError
from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.limits import LimitMap
from diffhci.core.tails import student_threshold
from diffhci.detection.false_alarm import FieldTrials


def flux_limits(
    likelihood: LikelihoodMap, trials: FieldTrials, completeness: float, false_alarm_prob: float | None
) -> LimitMap:
    """The flux that passes a threshold with probability ``completeness``, with small-sample tails.

    Noise passes the threshold somewhere in the field with ``false_alarm_prob``. None takes the usual
    "5 sigma": a false-positive fraction of 2.87e-7 at each position.
    """
    if not 0.01 <= completeness < 1:
        raise InputError(f"completeness is {completeness}, but must be a fraction from 0.01 to below 1.")
    if false_alarm_prob is not None and not 1e-100 < false_alarm_prob <= 0.5:
        raise InputError(f"false_alarm_prob is {false_alarm_prob}, but must be above 0 and at most 0.5.")
    threshold = 5.0 if false_alarm_prob is None else trials.threshold(false_alarm_prob)
    dof = np.where(likelihood.seen, likelihood.degrees_of_freedom, np.nan)
    snr = student_threshold(threshold, dof) + student_threshold(special.ndtri(completeness), dof)
    shared = ("grid", "epoch_mjd", "band", "unit", "star_flux", "throughput_corrected")
    return LimitMap(
        flux_limit=snr * likelihood.sigma,
        threshold_sigma=threshold,
        completeness=completeness,
        false_alarm_prob=trials.false_alarm_prob(threshold),
        **{name: getattr(likelihood, name) for name in shared},
    )
