"""Several methods, ranks or templates tried on the same frames, and the price that their candidates pay for it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from diffhci.detection.candidates import LISTED_BELOW, Candidate
from diffhci.pipeline.epoch.engine import Origin
from diffhci.pipeline.epoch.reduction import Reduction
from diffhci.stats.false_alarm import DETECTED_BELOW, JointLookElsewhere


def listed_templates(template: Any) -> list[Any]:
    """Return the spectral templates as a list. A list of numbers is one, and a list of anything else is several."""
    several = isinstance(template, list | tuple | np.ndarray) and np.ndim(template[0] if len(template) else 0) > 0
    files = isinstance(template, list | tuple) and all(isinstance(one, str | os.PathLike) for one in template)
    return list(template) if (several or files) and len(template) else [template]


def best_of(results: Mapping[str, Reduction]) -> Reduction:
    """Return the deepest reduction for the first template, with the candidates of all.

    The choice rests on the limits alone, so no candidate has a say in it. The false-alarm probabilities get a
    look-elsewhere correction for all the variants.
    """
    if len(results) == 1:
        return next(iter(results.values()))
    engines = {label: result.products.engine.of_frames for label, result in results.items()}
    first = next(iter(engines.values()))
    comparable = [label for label, own in engines.items() if own.job.channels is first.job.channels]
    limits = np.array([results[label].limits().map.flux_limit for label in comparable])
    worst = 2 * np.fmax.reduce(limits)  # an unseen place counts as a shallow one
    deepest = comparable[int(np.argmin(np.nansum(np.log(np.fmin(limits, worst)), axis=(1, 2))))]
    detections = [own.detection for own in engines.values()]
    trials = JointLookElsewhere.of([own.empty for own in detections], [own.trials for own in detections])
    counted = {label: _with(results[label], detection=own.detection.counting(trials)) for label, own in engines.items()}
    main, level = counted[deepest], trials.threshold(DETECTED_BELOW)
    found = []
    for label, result in counted.items():
        excess = trials.expected_regions(level) / engines[label].detection.trials.expected_regions(level)
        found += [Origin(label, result, candidate, excess) for candidate in result.candidates]
    origins = _merged(found, deepest, main.map.fwhm_mas)
    main.record.settings |= {"tried": list(results), "deepest": deepest}
    for label, other in ((label, result.record) for label, result in results.items() if label != deepest):
        main.record.timings_s[label] = round(sum(other.timings_s.values()) - other.timings_s["read"], 2)
        main.record.warnings += [f"{label}: {text}" for text in other.warnings if text not in main.record.warnings]
    detection = dataclasses.replace(main.products.engine.of_frames.detection, candidates=list(origins))
    return _with(main, detection=detection, origins=origins)


def _with(result: Reduction, **changes: Any) -> Reduction:
    return dataclasses.replace(result, products=dataclasses.replace(result.products.engine.of_frames, **changes))


def _merged(found: list[Origin], deepest: str, fwhm_mas: float) -> dict[Candidate, Origin]:
    """Return one candidate for each place, best first.

    The luckiest version of a candidate is biased, so that of the deepest map is taken if it is a detection there.
    Its extended light comes last.
    """
    origins: dict[Candidate, Origin] = {}
    patches = [own for own in found if own.candidate.kind == "extended" and own.candidate.false_alarm_prob == 1]
    found = sorted(found, key=lambda origin: (origin.candidate.false_alarm_prob, -origin.candidate.snr))
    while found and (not origins or found[0].candidate.false_alarm_prob < LISTED_BELOW):
        best = found[0].candidate
        near = [o for o in found if np.linalg.norm(o.candidate.offset_mas - best.offset_mas) < 0.7 * fwhm_mas]
        near = [next(o for o in near if o.label == label) for label in dict.fromkeys(o.label for o in near)]
        sure = (o for o in near if o.label == deepest and o.candidate.false_alarm_prob < DETECTED_BELOW)
        origin = next(sure, near[0])
        origins[dataclasses.replace(origin.candidate, false_alarm_prob=best.false_alarm_prob)] = origin
        found = [o for o in found if not any(o is other for other in near)]
    return origins | {own.candidate: own for own in patches if own.label == deepest}
