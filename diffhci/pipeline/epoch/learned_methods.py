"""The learned methods of ``reduce``: a Gaussian model first, and then a network that ranks the candidates."""

import dataclasses
import hashlib
import math
from pathlib import Path
from typing import Any, ClassVar, cast

import jax
import numpy as np

from diffhci.core.checks import check_count
from diffhci.core.errors import InputError
from diffhci.detection.detect import Detection
from diffhci.detection.sequence import AdiSequence
from diffhci.detection.sources import KnownSources
from diffhci.io.store.checkpoint import StageCheckpoint
from diffhci.io.store.detector import detector_file, read_detector
from diffhci.learned.data_sources import Archive, DataSource, OwnNulls, Simulations
from diffhci.learned.designs import DESIGNS
from diffhci.learned.detector import Detector, Domain
from diffhci.learned.input_grid import InputGrid
from diffhci.learned.model_and_co import RUNS
from diffhci.learned.ranked import Ranked, without_fitted
from diffhci.learned.split import Role, fingerprint, held_out, stream
from diffhci.learned.trainer import Trainer, pairs_for
from diffhci.pipeline.epoch.limit_options import LimitOptions
from diffhci.pipeline.result import Record
from diffhci.speckles.keywords import ArchiveKeywords, TrainingKeywords
from diffhci.speckles.klip import KLIP
from diffhci.speckles.method import Prepared, ReadArchive, Recorder
from diffhci.speckles.paco import PACO
from diffhci.speckles.sequence_method import AbstractSequenceMethod
from diffhci.speckles.trap import TRAP
from diffhci.stats.false_alarm import DETECTED_BELOW

# The default number of null maps resolves a false-alarm probability of 1%. The others are limits on what may be asked.
_NULLS, _FEWEST_NULLS, _MOST_NULLS, _MOST_STEPS = 200, 20, 2000, 20_000
_MOST_VALUES, _FIELD_FWHM = 2**23, (5.0, 24.0)  # limits on the cube, and on the field's radius
_MEASURED_SNR = 3.0  # a candidate below this in the Gaussian model gets a warning about its flux


@dataclasses.dataclass(frozen=True, kw_only=True)
class AbstractLearnedMethod(TrainingKeywords, AbstractSequenceMethod):
    """A neural network that ranks the candidates of a Gaussian model. Its name is that of its row in ``DESIGNS``.

    Attributes:
        gaussian: The method that gives the likelihood map, and the candidates' fluxes and errors.
    """

    exclusive = "has a score of its own"
    gaussian: ClassVar[AbstractSequenceMethod]

    def __post_init__(self) -> None:
        check_count(1, steps=self.steps)
        if (self.steps or 0) > _MOST_STEPS:
            raise InputError(f"steps is {self.steps}, but can be up to {_MOST_STEPS:,}: every example stays in memory.")
        if self.detector is not None and (unused := {"archive", "steps"} & set(self.given)):
            raise InputError(f"The detector is trained already, so it takes no {' or '.join(sorted(unused))}.")
        if isinstance(self.detector, Detector) and self.detector.method != self.name:
            raise InputError(f"The detector was trained as {self.detector.method}, not {self.name}.")

    def statistics(self, nulls: int | None, limits: LimitOptions) -> tuple[None, LimitOptions]:
        """Leave the Gaussian model its default null maps, since those that were asked for calibrate the score."""
        if nulls is not None and not _FEWEST_NULLS <= nulls <= _MOST_NULLS:
            raise InputError(
                f"nulls is {nulls}, but {self.name} needs {_FEWEST_NULLS} to {_MOST_NULLS:,}: "
                "its false-alarm probabilities rest on them alone."
            )
        return None, limits.for_a_learned_score()

    def bright_sources(self, sequence: AdiSequence, rng: np.random.Generator) -> KnownSources:
        """Return the sources that the Gaussian model would take for noise."""
        return self.gaussian.bright_sources(sequence, rng)

    def prepare(self, sequence: AdiSequence, record: Recorder, /) -> Prepared:
        """Set up the Gaussian model, if the sequence is one that a network can take."""
        self.need_turning(sequence, fewest=RUNS)
        if len(sequence.channels) > 1:
            raise InputError(
                f"{self.name} takes one channel, but there are {len(sequence.channels)}. Use paco or klip."
            )
        fwhm_mas, (least, most) = sequence.response.fwhm_mas, _FIELD_FWHM
        if not least <= sequence.outer_mas / fwhm_mas <= most:
            raise InputError(
                f"{self.name} searches a field of {least:g} to {most:g} FWHM in radius, and this one has "
                f"{sequence.outer_mas / fwhm_mas:.1f}. Give frames of {(least + 1) * fwhm_mas:.0f} to "
                f"{most * fwhm_mas:.0f} mas in radius; --radius-mas cuts them."
            )
        if sequence.frames.data.size > _MOST_VALUES:
            raise InputError(
                f"{self.name} filters the cube hundreds of times, and takes up to {_MOST_VALUES:,} values. This one "
                f"has {sequence.frames.data.size:,}. Use --bin-frames or --radius-mas."
            )
        return self.gaussian.prepare(sequence, record)

    def ranked(self, detection: Detection, nulls: int | None, read: ReadArchive, record: Record) -> Ranked:
        """Train a detector unless one is given, calibrate it, and run it. All is learnt without the fitted sources."""
        design, sequence, seed = DESIGNS[self.name], without_fitted(detection), record.seed
        detector = self.detector if self.detector is None else trained_detector(self.detector, record)
        steps, count = self.steps or design.steps, math.ceil((nulls or _NULLS) / 2)
        if detector is not None:
            detector.check_suits(sequence)
        others = read(self.given["archive"], sequence) if "archive" in self.given else []
        learns_here = detector is None and design.negatives != "others"
        counts = {Role.CALIBRATION: count, Role.TRAINING: pairs_for(steps) * learns_here}
        used = [] if detector is None else list(detector.null_angles_deg)
        own = OwnNulls(sequence, counts, seed, backwards=design.negatives == "reversed", used=used)
        key = _key([sequence, *others], self.name, steps, count, seed, detector and detector.weights)
        if (keeper := StageCheckpoint(self.checkpoint, key)).is_anothers:
            record.warn(f"{self.checkpoint} is of other frames or options, so the training starts again.")
        trainer = Trainer(design, InputGrid.of(sequence.outer_mas / sequence.response.fwhm_mas), seed, keeper)
        if detector is None:
            with record.timed("train"):
                detector = _trained(self.name, trainer, sequence, own, others, steps)
            kind = f"{len(others)} observations" if others else "simulations"
            record.settings["trained_on"] = "its own nulls" if learns_here else kind
        with record.timed("calibrate"):
            sets = [trainer.nulls("its own nulls", detector.network(), own, count)]
            sets += [] if detector.held_out is None else [trainer.grid.fitted(detector.held_out)]
            result = Ranked.calibrated(detection, detector, trainer.grid, sets)
        _describe(result, 2 * count, record)
        return result


@dataclasses.dataclass(frozen=True, kw_only=True)
class SODINN(AbstractLearnedMethod):
    """Rank KLIP's candidates by a convolutional LSTM through annular PCA's residuals at eight ranks (``sodinn``).

    It learns from the sequence itself, in runs that turn backwards. It takes one channel of eight frames or more.

    Attributes:
        detector: A network that is trained already: a reduction's ``detector``, or its folder.
        steps: The length of the training, up to 20,000. The default is 1,200.
        checkpoint: The file from which an interrupted training resumes. The default is ``checkpoint.npz`` in ``out``.

    Examples:
        >>> result = dh.reduce(visit, method=dh.SODINN(steps=600))
    """

    name, gaussian = "sodinn", KLIP()


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepPACO(AbstractLearnedMethod):
    """Rank PACO's candidates by a U-Net on its whitened, derotated frames (``deep-paco``).

    It learns from the sequence itself, in shuffled runs. It takes one channel of eight frames or more.

    Attributes:
        detector: A network that is trained already: a reduction's ``detector``, or its folder.
        steps: The length of the training, up to 20,000. The default is 1,200.
        checkpoint: The file from which an interrupted training resumes. The default is ``checkpoint.npz`` in ``out``.

    Examples:
        >>> result = dh.reduce(visit, method=dh.DeepPACO(steps=600))
    """

    name, gaussian = "deep-paco", PACO()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelAndCo(ArchiveKeywords, AbstractLearnedMethod):
    """Rank TRAP's candidates by a network that has learnt the speckles of other observations (``model-and-co``).

    It takes one channel of eight frames or more.

    Attributes:
        detector: A network that is trained already: a reduction's ``detector``, or its folder.
        steps: The length of the training, up to 20,000. The default is 1,000.
        checkpoint: The file from which an interrupted training resumes. The default is ``checkpoint.npz`` in ``out``.
        archive: Six observations or more to learn from, in place of simulations: a folder of them, or a list of what
            :func:`read` takes, or of mappings of its keywords.

    Examples:
        >>> result = dh.reduce(visit, method=dh.ModelAndCo(steps=500))
    """

    name, gaussian = "model-and-co", TRAP()


@dataclasses.dataclass(frozen=True, kw_only=True)
class CNN(AbstractLearnedMethod):
    """Rank KLIP's candidates by four convolutions on one PCA residual (``cnn``).

    It is the control among the learned methods, and learns from simulations. It takes one channel of eight frames or
    more.

    Attributes:
        detector: A network that is trained already: a reduction's ``detector``, or its folder.
        steps: The length of the training, up to 20,000. The default is 1,200.
        checkpoint: The file from which an interrupted training resumes. The default is ``checkpoint.npz`` in ``out``.

    Examples:
        >>> result = dh.reduce(visit, method=dh.CNN(steps=600))
    """

    name, gaussian = "cnn", KLIP()


def trained_detector(detector: Any, record: Record) -> Detector:
    """Return a detector from any of the forms that ``reduce`` takes. The record takes the checksum of a file."""
    if isinstance(detector, Detector):
        return detector
    if not isinstance(detector, str | Path):
        raise InputError(f"detector must be a folder, a file or a reduction's detector, not {detector!r}.")
    record.add_inputs([detector_file(detector)])
    return read_detector(detector)


def _trained(
    method: str, trainer: Trainer, sequence: AdiSequence, own: OwnNulls, others: list[AdiSequence], steps: int
) -> Detector:
    """Train a network on the sequence's own null maps, on the other observations, or on simulations."""
    design, seed, supply, held = trainer.design, trainer.seed, cast(DataSource, own), None
    if design.negatives == "others":
        supply = Archive(sequence, held_out(others, seed), seed) if others else Simulations(sequence, seed)
    settings, start = design.settings(sequence), jax.random.key(stream(seed, Role.TRAINING).integers(2**31))
    network, _, losses = trainer.trained(design.network(start, **settings), supply, steps)
    if not np.isfinite(losses[-1]):
        raise InputError(f"The training of {method} diverged. Do the frames hold extreme values?")
    if supply is not own:
        held = trainer.nulls("other observations", network, supply, len(own.angles_deg[Role.CALIBRATION]))
    weights = jax.device_get(jax.tree.leaves(network))
    used = np.reshape(own.angles_deg[Role.TRAINING], (-1, sequence.times))
    return Detector(method, settings, weights, Domain.of(sequence), losses, used, list(map(fingerprint, others)), held)


def _key(sequences: list[AdiSequence], *others: Any) -> str:
    """Return a digest of all that a checkpoint depends on."""
    digest = hashlib.sha256()
    for part in jax.tree.leaves([[(own.frames.data, own.placements, own.response.psfs) for own in sequences], others]):
        digest.update(np.asarray(part).tobytes())
    return digest.hexdigest()[:16]


def _describe(result: Ranked, nulls: int, record: Record) -> None:
    """Record the training and the calibration, and warn of each source that only one of the two models sees."""
    losses, fwhm_mas = result.detector.losses, result.map.fwhm_mas
    record.settings |= {"steps": len(losses), "calibration_nulls": nulls} | result.detector.settings
    tenths = np.array_split(losses, min(len(losses), 10))
    record.diagnostics |= {
        "training_loss_by_tenth": [round(float(part.mean()), 3) for part in tenths],
        "independent_nulls": [round(len(own.quadrants) / 4 / own.repeats) for own in result.trials.peaks],
        "score_widening": result.trials.inflation,
        "score_threshold": result.trials.threshold(DETECTED_BELOW),
    }
    found = [own for own in result.candidates if own.false_alarm_prob < DETECTED_BELOW]
    for own in (own for own in found if own.snr < _MEASURED_SNR):
        record.warn(
            f"Only the network sees the source at {own.sep_mas:.0f} mas, PA {own.pa_deg:.0f}. The Gaussian model gives "
            f"it an S/N of {own.snr:.1f}, so its flux is hardly measured, and search and fit will make little of it."
        )
    for own in (own for own in result.gaussian.candidates if own.false_alarm_prob < DETECTED_BELOW):
        if not any(np.linalg.norm(own.offset_mas - other.offset_mas) < fwhm_mas for other in found):
            record.warn(
                f"The Gaussian model detects a source at {own.sep_mas:.0f} mas, PA {own.pa_deg:.0f}, with S/N "
                f"{own.snr:.1f}. The network does not."
            )
