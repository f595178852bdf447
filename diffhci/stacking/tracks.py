"""Finding tracks in turn, and the chance that noise alone would give their scores."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.progress import track as progress
from diffhci.orbits.orbit import REFERENCE_MJD, Orbit
from diffhci.stacking import kernel
from diffhci.stacking.refine import refine
from diffhci.stacking.score import Stack, single_track_tail
from diffhci.stacking.space import OrbitSpace, orbits_needed

MIN_ORBITS, MAX_ORBITS = 2**20, 2**26
_REFINED = 32
_LISTED, _MAX_LISTED = 4, 10
_SECURE = 1e-4  # strict, since refinement multiplies the trials, and subtracting a noise track would lower the nulls
_CHUNKS_PER_TICK = 256


@dataclasses.dataclass(frozen=True)
class Track:
    """An orbit and what the maps hold along it. Per-epoch values are NaN where it was unseen.

    Attributes:
        flux: The best flux of each epoch's group.
        rivals: The scores and orbits of all the peaks that were climbed with this one, itself included.
        secure: Whether Gaussian noise could hardly give this score, even if every trial orbit were independent.
    """

    orbit: Orbit
    score: float
    offsets_mas: Float[np.ndarray, "epoch 2"]
    snr: Float[np.ndarray, " epoch"]
    sigma: Float[np.ndarray, " epoch"]
    flux: Float[np.ndarray, " epoch"]
    rivals: tuple[np.ndarray, Orbit]
    secure: bool

    def mean_flux(self) -> float:
        """The inverse-variance mean over the epochs, which must share a unit."""
        return float(np.nansum(self.snr / self.sigma) / (np.nansum(self.sigma**-2) or np.nan))

    def flags(self) -> list[str]:
        """``one_epoch`` or ``two_epochs`` where the others add next to nothing."""
        shares = np.sort(np.maximum(np.nan_to_num(self.snr), 0) ** 2)[::-1]
        for count, flag in ((1, "one_epoch"), (2, "two_epochs")):
            if len(shares) > count and shares[:count].sum() > 0.9 * shares.sum():
                return [flag]
        return []


class Searcher:
    """One bank of trial orbits, for a set of maps and for their nulls. Use it with float64 on."""

    def __init__(
        self, maps: Sequence[LikelihoodMap], groups: tuple[int, ...], space: OrbitSpace, seed: int, n_orbits: int | None
    ) -> None:
        self.maps, self.groups, self.space, self._seed = list(maps), groups, space, seed
        self.orbits_needed = orbits_needed(space, maps, jax.random.key(seed + 1))
        self._chunks = math.ceil((n_orbits or np.clip(self.orbits_needed, MIN_ORBITS, MAX_ORBITS)) / kernel.CHUNK)
        self.n_orbits = self._chunks * kernel.CHUNK

    def best_track(self, maps: Sequence[LikelihoodMap]) -> Track:
        scores, orbits = self._peaks(Stack.of(maps, self.groups), np.zeros(len(maps)))
        orbit = jax.tree.map(lambda element: float(element[np.argmax(scores)]), orbits)
        offsets_mas = _offsets(orbit, np.array([m.date() for m in maps]))
        snr = np.array([m.at(m.snr, offset) for m, offset in zip(maps, offsets_mas, strict=True)])
        sigma = np.array([m.sigma_at(offset) for m, offset in zip(maps, offsets_mas, strict=True)])
        b, a = (np.bincount(self.groups, np.nan_to_num(values)) for values in (snr / sigma, sigma**-2))
        flux = (b / np.where(a > 0, a, np.nan))[list(self.groups)]
        score = float(scores.max())
        secure = single_track_tail(score, max(self.groups) + 1) * max(self.n_orbits, self.orbits_needed) < _SECURE
        return Track(orbit, score, np.asarray(offsets_mas), snr, sigma, flux, (scores, orbits), secure)

    def tracks(self) -> tuple[list[Track], list[LikelihoodMap]]:
        """Tracks in turn, each found with those before it subtracted; and the maps less the secure ones."""
        found: list[Track] = []
        maps = empty = self.maps
        for count in range(_MAX_LISTED):
            found.append(self.best_track(maps))
            secure = maps is empty and found[-1].secure
            maps = subtract_track(maps, found[-1])
            if secure:
                empty = maps
            elif count + 1 >= _LISTED:
                break
        return sorted(found, key=lambda track: -track.score), empty

    def null_scores(self, empty: Sequence[LikelihoodMap], count: int) -> np.ndarray:
        """The best scores of whole searches, refinement included, with each epoch turned at random."""
        stack = Stack.of(empty, self.groups)
        turns_deg = np.random.default_rng(self._seed).uniform(0, 360, (count, len(empty)))
        return np.array([self._peaks(stack, turns)[0].max() for turns in progress(turns_deg, "Null searches")])

    def _peaks(self, stack: Stack, turns_deg: np.ndarray) -> tuple[np.ndarray, Orbit]:
        best, key = kernel.empty_top_list(), jax.random.key(self._seed)
        for first in progress(range(0, self._chunks, _CHUNKS_PER_TICK), "Scanning orbits"):
            span = np.array([first, min(first + _CHUNKS_PER_TICK, self._chunks)], np.int32)
            best = jax.block_until_ready(kernel.scan(best, stack, self.space, key, span, np.float32(turns_deg)))
        orbits = jax.tree.map(lambda element: np.asarray(element, float), best[1])
        tracks = _offsets(jax.tree.map(lambda element: element[:, None], orbits), REFERENCE_MJD + stack.days)
        chosen = _distinct_first(np.asarray(tracks) / stack.fwhm_mas[:, None])[:_REFINED]
        return jax.device_get(refine(stack, self.space, jax.tree.map(lambda e: e[chosen], orbits), turns_deg))


_offsets = jax.jit(Orbit.offset_mas)


def _distinct_first(tracks_fwhm: np.ndarray) -> np.ndarray:
    """An order that keeps the ranking, but puts last each track that stays near a better one."""
    apart = np.linalg.norm(tracks_fwhm[:, None] - tracks_fwhm, axis=-1).max(axis=-1)
    return np.argsort(np.tril(apart < 0.5, -1).any(axis=1), kind="stable")


def subtract_track(maps: Sequence[LikelihoodMap], track: Track) -> list[LikelihoodMap]:
    """An epoch that shows the source by itself loses its own flux; the others lose their group's."""
    fluxes = np.fmax(np.where(track.snr > 5, track.snr * track.sigma, track.flux), 0).tolist()
    return [m.without(offset, flux) for m, offset, flux in zip(maps, track.offsets_mas, fluxes, strict=True)]


def false_alarm_prob(score: float | np.ndarray, null_scores: np.ndarray) -> np.ndarray:
    """The chance that a whole search of noise reaches ``score``, from a Gumbel law fitted to the nulls.

    The law is that of ``score**2 / 2``, whose tail cannot fall faster than a single Gaussian's. Below
    about ``1 / len(null_scores)`` this is an extrapolation.
    """
    nulls = null_scores**2 / 2
    scale = max(nulls.std(ddof=1) * math.sqrt(6) / math.pi, 1.0)
    mode = nulls.mean() - np.euler_gamma * scale
    scale *= 1 + len(nulls) ** -0.5  # one standard error wider, since errors in it do not cancel in the tail
    return -np.expm1(-np.exp(np.minimum(mode - np.square(score) / 2, 50 * scale) / scale))
