"""KLIP: projecting out the principal components of the references (Soummer et al. 2012, ApJL 755, L28).

One decomposition serves every rank. Its derivative is KLIP-FM (Pueyo 2016, ApJ 824, 117), and as the filter's
template that gives the forward-model matched filter (Ruffio et al. 2017, ApJ 842, 14).
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from diffhci.core.checks import check_count
from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.quantities import plain_units
from diffhci.detection.sequence import AdiSequence, Cube
from diffhci.detection.statistic import AbstractSubtraction
from diffhci.speckles.keywords import RankKeywords
from diffhci.speckles.method import AbstractMethod
from diffhci.speckles.pca import RESOLVED, ranks, truncated_solve
from diffhci.speckles.references import Choice, Protection
from diffhci.speckles.sequence_method import AbstractAnnularMethod, Variant
from diffhci.speckles.whole_frame import WholeFrameKLIP
from diffhci.speckles.zones import Zones


@dataclasses.dataclass(frozen=True, kw_only=True)
class AbstractKLIP(RankKeywords[int], AbstractAnnularMethod):
    """The options and the variants that KLIP and its forward-model matched filter share."""

    forward_modelled: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(0, rank=self.rank)

    def variants(self, sequence: AdiSequence) -> list[Variant]:
        """Return KLIP of the whole frame with no protection, of annuli with some, or both."""

        def variant(protection: Protection) -> Variant:
            width_fwhm, modelled = self.annulus_fwhm or (2.0 if protection.fwhm else None), self.forward_modelled
            return lambda part: KlipSubtraction(
                Zones(part, width_fwhm), protection, self.rank, forward_modelled=modelled
            )

        protected = self.forward_modelled or "sdi" in self._kinds(sequence)
        plain = self.rank is not None and self.annulus_fwhm is None
        tried_fwhm = (0.5,) if protected else (0.0,) if plain else (0.0, 0.5)
        return [variant(protection) for protection in self._protections(sequence, *tried_fwhm)]


@plain_units
@dataclasses.dataclass(frozen=True, kw_only=True)
class KLIP(AbstractKLIP):
    """Project out the principal components of the reference frames (``klip``; Soummer et al. 2012).

    It takes any frames. For a sequence, injected planets choose between the whole frame with no protection and
    protected annuli; a rank alone asks for the first. With an instrument model it uses the whole frame, and takes
    only a rank.

    Attributes:
        rank: The number of components. By default injected planets choose it. At 0, the mean is subtracted.
        protection_fwhm: How far a planet must move between a frame and its references, in FWHM. By default
            0 and 0.5 are tried, or for SDI 0.5 alone.
        annulus_fwhm: The width of the annuli, in FWHM. The default is 2 with protection, and otherwise the whole frame.
        diversity: Which of ``adi``, ``sdi`` and ``rdi`` give references, as in ``adi+sdi``. By default all that can.

    Examples:
        >>> result = dh.reduce(visit, method=dh.KLIP(rank=5))
    """

    def for_frames(self, frames: Frames) -> AbstractMethod[Any]:
        """Return this method for a sequence, and its form for a few whole frames where there is an instrument model."""
        if not frames.instrument:
            return self
        for name in (name for name in self.given if name != "rank"):
            raise InputError(f"{name} is for a sequence with a measured PSF, not for {frames.instrument}.")
        return WholeFrameKLIP(rank=self.rank)


@plain_units
@dataclasses.dataclass(frozen=True, kw_only=True)
class FMMF(AbstractKLIP):
    """Filter KLIP's residuals with the planet's image as KLIP distorts it (``fmmf``; Ruffio et al. 2017).

    This is the forward-model matched filter, in protected annuli. It takes a sequence of up to 2**27 values.

    Attributes:
        rank: The number of components. By default injected planets choose it.
        protection_fwhm: How far a planet must move between a frame and its references, in FWHM. By default
            it is 0.5.
        annulus_fwhm: The width of the annuli, in FWHM. The default is 2 with protection, and otherwise the whole frame.
        diversity: Which of ``adi``, ``sdi`` and ``rdi`` give references, as in ``adi+sdi``. By default all that can.

    Examples:
        >>> result = dh.reduce(visit, method=dh.FMMF(rank=3))
    """

    forward_modelled = True

    def variants(self, sequence: AdiSequence) -> list[Variant]:
        """Return KLIP in protected annuli, for a cube that is small enough."""
        self.need_small(sequence)
        return super().variants(sequence)


class KlipSubtraction(AbstractSubtraction):
    """KLIP's subtraction in each zone, at any rank. Rank 0 subtracts the references' mean.

    ``sources[zone, zone]`` marks the zones whose pixels give each zone its modes. By default each uses its own.
    """

    def __init__(
        self, zones: Zones, protection: Protection, rank: int | None = None, *, forward_modelled: bool = False,
        sources: np.ndarray | None = None,
    ) -> None:  # fmt: skip
        self._zones, self._choice, self.forward_modelled = zones, Choice.of(zones, protection), forward_modelled
        self._sources, most = sources, int(self._choice.counts.max())
        # A frame that is among its own references is fitted exactly by all their modes.
        own = protection.fwhm == 0 and protection.diversity != {"rdi"}
        highest = (most - 1) // 2 if own else most - 1
        self.strengths = ranks(0, min(max(highest, 0), 100), rank, max(most - 1 - own, 0))
        self.settings = {"zones": len(zones), "protection_fwhm": protection.fwhm}

    def __call__(self, cube: Cube) -> Callable[..., Cube]:
        parts = _decomposed(self._zones.grams(cube), self._choice, self._sources)
        return lambda rank, out=None: self._zones.subtract(cube, _mixing(*parts, self._choice, rank), out)


@jax.jit
def _decomposed(grams: Array, choice: Choice, sources: Array | None) -> tuple[Array, ...]:
    """Return each zone's normal equations, with the eigenvalues and eigenvectors of their matrix."""
    gram, cross = choice.normal_equations(
        grams if sources is None else jnp.tensordot(sources, grams, 1, precision="highest")
    )
    return gram, cross, *jnp.linalg.eigh(jax.lax.stop_gradient(gram), symmetrize_input=False)


@jax.jit
def _mixing(gram: Array, cross: Array, values: Array, vectors: Array, choice: Choice, rank: Array) -> Array:
    """Return the mixture of references that equals each frame's projection on the first ``rank`` components."""
    kept = (jnp.arange(values.shape[-1])[::-1] < rank) & (values > RESOLVED * values[..., -1:])
    return choice.mixing(truncated_solve(gram, cross, values, vectors, kept.astype(values.dtype)))
