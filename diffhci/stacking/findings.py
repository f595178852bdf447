"""Tracks in turn, and the null searches that say which of them noise could have made.

Bright sources come first. One is accepted, and left out of the nulls, only if it stands whatever the tails of
the noise. All that is left is then searched with its outliers tamed, exactly as its nulls are.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.detection.false_alarm import DETECTED_BELOW
from diffhci.stacking.differential import without_extended_light
from diffhci.stacking.false_alarm import FalseAlarm, NullLaw
from diffhci.stacking.noise import Noise
from diffhci.stacking.outliers import Tails
from diffhci.stacking.rivals import best_rival
from diffhci.stacking.searcher import Searcher
from diffhci.stacking.stack import Stack
from diffhci.stacking.tracks import Photometry, Track, measure, subtract_source
from diffhci.stacking.turns import null_turns_deg

_LISTED, _MAX_LISTED = 4, 10
_WORTH_CHECKING = 0.1


@dataclasses.dataclass(frozen=True)
class Findings:
    """``tracks`` are best first. ``empty`` are the maps less all that was detected."""

    tracks: list[Track]
    null_scores: np.ndarray
    empty: Sequence[LikelihoodMap]
    scales: np.ndarray
    tails: Tails
    persistence: float


def false_alarm(track: Track, null_scores: np.ndarray) -> FalseAlarm:
    """NaN without nulls. Extended light is no point source, so its probability is one."""
    if track.extended:
        return FalseAlarm(1.0, 1.0, 1.0)
    return NullLaw(null_scores)(track.score) if len(null_scores) else FalseAlarm(np.nan, np.nan, np.nan)


class _Round:
    """One scan of what is left, and the tracks that it gives."""

    def __init__(self, searcher: Searcher, noise: Noise, drifts_mas: Mapping[str, np.ndarray]) -> None:
        self.noise, self._drifts_mas = noise, drifts_mas
        self.stack = Stack.of(noise.maps, noise.snr, searcher.score)
        self._others = searcher.tracks(noise.maps, self.stack)
        self.best = self._with_rivals(next(self._others))

    def others(self, count: int) -> list[Track]:
        return [self._with_rivals(track) for track in itertools.islice(self._others, count)]

    def _with_rivals(self, track: Track) -> Track:
        rivals = {name: best_rival(self.stack, track, drift) for name, drift in self._drifts_mas.items()}
        return dataclasses.replace(track, rivals=rivals)


def find_tracks(
    searcher: Searcher, maps: Sequence[LikelihoodMap], drifts_mas: Mapping[str, np.ndarray], nulls: int, seed: int
) -> Findings:
    """``drifts_mas`` gives each rival's motion, by epoch."""
    found, latest = _bright_tracks(searcher, maps, drifts_mas)
    noise, turns_deg = latest.noise, null_turns_deg(maps, searcher.space.reach_mas, nulls, seed)
    null_scores = searcher.null_scores(latest.stack, turns_deg)
    empty, faint = noise.maps, list[Track]()
    while True:
        track, left = latest.best, latest.noise.maps
        chance = false_alarm(track, null_scores).prob
        if chance < _WORTH_CHECKING:
            track, cleaned = _explained(left, track)
        faint.append(track)
        if chance < DETECTED_BELOW or track.extended:
            empty = left = cleaned
        else:
            others = latest.others(max(_LISTED - len(found) - len(faint), 0))
            faint += others
            if len(found) + len(faint) >= _LISTED:
                break
            for source in (track, *others):
                left = subtract_source(left, source)
        if len(found) + len(faint) >= _MAX_LISTED:
            break
        del latest
        latest = _Round(searcher, Noise.of(left, maps).tamed(), drifts_mas)
    tracks = sorted(found + faint, key=lambda track: (track.extended, -track.score))
    return Findings(tracks, null_scores, empty, noise.scales, noise.tails, noise.persistence)


def best_track(searcher: Searcher, maps: Sequence[LikelihoodMap]) -> Track:
    """The first of :func:`find_tracks`, without its rivals."""
    found, latest = _bright_tracks(searcher, maps, {})
    return max([*found, latest.best], key=lambda track: (not track.extended, track.score))


def _bright_tracks(
    searcher: Searcher, maps: Sequence[LikelihoodMap], drifts_mas: Mapping[str, np.ndarray]
) -> tuple[list[Track], _Round]:
    """The accepted tracks, and a round on the tamed remainder."""
    latest, offered = _Round(searcher, Noise.of(maps, maps), drifts_mas), list[tuple[Track, Photometry]]()
    while latest.best.secure and len(offered) < _MAX_LISTED - 1:
        source = _source(latest.noise.maps, latest.best)
        source = dataclasses.replace(source, snr=latest.noise.at(source.offsets_mas))
        track, left = latest.best, latest.noise.maps
        del latest  # its stack is as large as the maps
        track, left = _explained(left, track)
        offered.append((track, source))
        latest = _Round(searcher, Noise.of(left, maps), drifts_mas)
    noise = latest.noise
    accepted = [track for track, source in offered if track.extended or searcher.is_secure(_doubted(source, noise))]
    if len(accepted) < len(offered):
        left = list(maps)
        for track in accepted:
            left = _explained(left, track)[1]
        noise = Noise.of(left, maps)
    noise = noise.tamed()
    return accepted, latest if noise is latest.noise else _Round(searcher, noise, drifts_mas)


def _source(maps: Sequence[LikelihoodMap], track: Track) -> Photometry:
    """The track, or a rival that scores higher."""
    rival = max(track.rivals.values(), key=lambda rival: rival.score, default=None)
    if rival is None or rival.score < track.score:
        return measure(maps, track.groups, track.offsets_mas, track.brightness)
    return measure(maps, track.groups, rival.offsets_mas, np.ones(len(maps)))


def _explained(maps: Sequence[LikelihoodMap], track: Track) -> tuple[Track, list[LikelihoodMap]]:
    """The track, marked if it is extended light, and the maps without whatever it is."""
    source = _source(maps, track)
    cleaned = without_extended_light(maps, source)
    return dataclasses.replace(track, extended=cleaned is not None), cleaned or subtract_source(maps, source)


def _doubted(source: Photometry, noise: Noise) -> float:
    """The score with the noise's own tails, and with no map counted for much more than its group's median flux."""
    seen, squared = np.isfinite(source.snr) & np.isfinite(source.sigma), 0.0
    tails = Tails.fit(noise.samples.values)
    for group in set(source.groups):
        members = seen & np.equal(source.groups, group)
        if members.any():
            snr, weight = source.snr[members], (source.brightness / source.sigma)[members]
            weight /= np.linalg.norm(weight)
            median = np.quantile(snr / weight, 0.5, weights=weight**2, method="inverted_cdf")
            snr = np.minimum(snr, 1.5 * max(median, 0) * weight + 3)
            squared += max(float(weight @ tails.cautious(snr)), 0) ** 2
    return (squared / noise.redundancy) ** 0.5
