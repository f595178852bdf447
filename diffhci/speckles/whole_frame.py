"""KLIP for the few frames of a space telescope, whose bad pixels differ and cannot be interpolated.

Pixels are first divided by the speckle noise at their separation, so that the components describe the
whole field and not only its bright centre.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.radial import radial_scatter
from diffhci.detection.spikes import find_spikes
from diffhci.speckles.keywords import RankKeywords
from diffhci.speckles.method import AbstractMethod, FrameInputs, Prepared, Recorder, frame_subtraction
from diffhci.speckles.pca import ranks, truncated_solve

_matmul = functools.partial(jnp.matmul, precision="highest")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WholeFrameKLIP(RankKeywords[int], AbstractMethod[FrameInputs]):
    """The form that :class:`KLIP` takes for frames with an instrument model."""

    name = "klip"

    def prepare(self, inputs: FrameInputs, record: Recorder, /) -> Prepared:
        """Take the components from the reference stars if there are any, and otherwise from the rolls themselves."""
        science, response, fwhm_mas = inputs.science, inputs.response, inputs.response.fwhm_mas
        if inputs.reference is None:
            # A cosmic ray would take a mode for itself, and so hide from the check on the residuals.
            science = science.masked(find_spikes(science, science.data - np.median(science.data, axis=0), fwhm_mas))
            return frame_subtraction(AngularKlip(science, fwhm_mas, self.rank), science, response, record)
        science, library = aligned_library(science, inputs.reference)
        return frame_subtraction(ReferenceKlip(science, library, fwhm_mas, self.rank), science, response, record)


@jax.jit
def _subtract_own_modes(data: Array, good: Array, noise: Array, rank: Array) -> Array:
    """Subtract the mean frame, and the first ``rank`` principal components of the frames themselves."""
    mean = jnp.sum(data * good, axis=0) / jnp.maximum(good.sum(axis=0), 1)
    rows = (good * (data - mean) / noise).reshape(len(data), -1)
    kept = (jnp.arange(len(data))[::-1] < rank).astype(rows.dtype)
    gram = _matmul(rows, rows.T)
    projector = truncated_solve(gram, gram, *jnp.linalg.eigh(jax.lax.stop_gradient(gram)), kept)
    return good * noise * (rows - _matmul(projector, rows)).reshape(data.shape)


class AngularKlip:
    """KLIP for ADI, in which the frames are their own library. Rank 0 subtracts the mean frame only."""

    strength_name, smooth = "rank", True

    def __init__(self, science: Frames, fwhm_mas: float, rank: int | None = None) -> None:
        if len(science) < 2:
            raise InputError("One frame cannot be its own reference. Give --reference, or frames at more angles.")
        self.strengths = ranks(0, min((len(science) - 1) // 2, 100), rank, len(science) - 2)
        good = science.good
        mean = science.data.sum(axis=0) / np.maximum(good.sum(axis=0), 1)
        noise = radial_scatter(good * (science.data - mean), science.separations_mas(), 2 * fwhm_mas)
        if not np.isfinite(noise).all():
            raise InputError("All the frames are the same, so none can be a reference for another.")
        self._fixed = jax.device_put((good, noise))

    def __call__(self, data: Any) -> Callable[[int], Array]:
        return functools.partial(_subtract_own_modes, data, *self._fixed)


@jax.jit
def _subtract_fixed_modes(data: Array, good: Array, noise: Array, modes: Array, overlaps: Array, rank: Array) -> Array:
    """Fit and subtract the modes up to ``rank``. ``overlaps`` are their products over each frame's good pixels."""
    used = jnp.arange(len(modes)) <= rank
    rows = (good * data / noise).reshape(len(data), -1)
    inverse = jnp.linalg.inv(jnp.where(used & used[:, None], overlaps, jnp.eye(len(modes))))
    amounts = jnp.sum(inverse * (used * _matmul(rows, modes.T))[:, None], axis=-1)
    return good * noise * (rows - _matmul(amounts, modes)).reshape(data.shape)


class ReferenceKlip:
    """KLIP for RDI, in which other stars are the library. A uniform background is always projected out with it."""

    strength_name, smooth = "rank", True

    def __init__(self, science: Frames, library: np.ndarray, fwhm_mas: float, rank: int | None = None) -> None:
        """Take a ``library`` of ``[frame, y, x]``, aligned with the science frames and finite where they are good."""
        good = science.good
        mean, seen = library.mean(axis=0), good.any(axis=0)
        scale = np.sum(science.data * mean, axis=(1, 2)) / np.sum(good * mean**2, axis=(1, 2))
        rough = good * (science.data - scale[:, None, None] * mean)
        noise = np.nan_to_num(radial_scatter(rough, science.separations_mas(), 2 * fwhm_mas), nan=1.0)
        flat = (seen / noise).ravel() / np.linalg.norm(seen / noise)
        rows = (seen * library / noise).reshape(len(library), -1)
        rows -= np.outer(rows @ flat, flat)
        _, sizes, modes = np.linalg.svd(rows / np.linalg.norm(rows, axis=1, keepdims=True), full_matrices=False)
        independent = int(np.sum(sizes > 1e-6 * sizes[0]))
        self.strengths = ranks(1, min(independent, 100), rank, independent)
        modes = np.vstack([flat, modes[: self.strengths[-1]]])
        lost = (modes[:, bad.ravel()] for bad in seen & ~good)
        overlaps = np.eye(len(modes)) - np.stack([part @ part.T for part in lost])
        self._fixed = jax.device_put((good, noise, modes, overlaps))

    def __call__(self, data: Any) -> Callable[[int], Array]:
        return functools.partial(_subtract_fixed_modes, data, *self._fixed)


def aligned_library(science: Frames, reference: Frames) -> tuple[Frames, np.ndarray]:
    """Return the science frames less any pixel that no reference saw, and the references on their pixels.

    The references move together, which keeps their dithers, and not at all when they share the science
    frames' pixels to within a dither, which keeps the detector's own pattern.
    """
    shift = science.star_xy.mean(axis=0) - reference.star_xy.mean(axis=0)
    if np.abs(shift).max() > 0.25:
        reference = reference.shifted(shift)
    good, seen = reference.good, reference.good.any(axis=0)
    common = good.all(axis=0)
    levels = np.sum(np.abs(reference.data) * (common if common.any() else good), axis=(1, 2), dtype=float)
    scaled = reference.data / levels[:, None, None]
    library = np.where(good, scaled, scaled.sum(axis=0) / np.maximum(good.sum(axis=0), 1))
    return science.masked(~seen), library
