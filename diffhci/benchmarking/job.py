"""``benchmark``: every entrant on every data set, at one false-alarm rate."""

import hashlib
import importlib.metadata
import warnings
from pathlib import Path
from typing import Any

import jax

from diffhci.benchmarking import entrants as known
from diffhci.benchmarking.data_set import DataSet
from diffhci.benchmarking.entrants import Entrant
from diffhci.benchmarking.keywords import BenchmarkKeywords
from diffhci.benchmarking.outcome import Outcome, run_entrant
from diffhci.benchmarking.result import Benchmark, Entry
from diffhci.benchmarking.scores import Scores
from diffhci.benchmarking.sources import FULL, QUICK, described
from diffhci.benchmarking.trials import TrialSet
from diffhci.core.checks import check_count, numbers
from diffhci.core.errors import InputError
from diffhci.core.keywords import takes
from diffhci.core.progress import quiet_log
from diffhci.io.store.folder import PathLike, as_path, check_destination
from diffhci.pipeline.result import Record, log

_QUICK_METHODS = ("flip", "klip", "loci", "paco")
_KEPT = "outcomes"


@takes(BenchmarkKeywords)
def benchmark(given: BenchmarkKeywords) -> Benchmark:
    """Compare ways of finding planets, with each one's threshold set on the same empirical nulls.

    Returns:
        Each method's depth and cost on each data set. Its outcome is kept in ``out`` as soon as it is known.
    """
    check_destination(given.out, overwrite=given.overwrite)
    check_count(0, seed=given.seed)
    check_count(8, trials=given.trials)
    check_count(1, nulls=given.nulls)
    if not 0 < (false_alarm_prob := numbers(given.false_alarm_prob, "false_alarm_prob", [1], "a probability")[0]) < 1:
        raise InputError(f"false_alarm_prob is {false_alarm_prob:g}, but must be between 0 and 1.")
    kept = _kept_folder(given.out, resume=given.resume, overwrite=given.overwrite)
    if (method := given.method) is None:
        method = _QUICK_METHODS if given.quick else [*known.OWN, *known.installed_peers()]
    entrants = [known.built_in(name, given.seed) for name in _listed(method)]
    entrants += known.user_entrants({} if given.entrant is None else given.entrant)
    _check_names("entrant", names := [one.name for one in entrants])

    record = Record("benchmark", given.seed)
    trials, nulls = given.trials or (12 if given.quick else 40), given.nulls or (8 if given.quick else 20)
    with jax.enable_x64(False), record.timed("freeze"):
        items = _listed((QUICK if given.quick else FULL) if given.data is None else given.data)
        data_sets = [DataSet.of(keys, record) for item in items for keys in described(item, record)]
        _check_names("data set", [data_set.name for data_set in data_sets])
        frozen = [TrialSet.draw(data_set, trials, nulls, given.seed) for data_set in data_sets]
    record.settings = {"false_alarm_prob": false_alarm_prob, "trials": trials, "nulls": nulls}
    record.settings |= {"entrants": names, "digests": {t.data_set.name: t.digest for t in frozen}}
    if few := [own.data_set.name for own in frozen if own.null_count * false_alarm_prob < 1]:
        record.warn(
            f"There are too few nulls in {', '.join(few)} to count false alarms at a rate of {false_alarm_prob:g}. "
            "Thresholds there are extrapolated from lower peaks, and tend to be too high for all entrants."
        )
    for stale in kept.glob("*.npz") if kept and not given.resume else ():
        stale.unlink()
    with record.timed("contests"):
        entries = [_entry(one, own, false_alarm_prob, kept, resume=given.resume) for own in frozen for one in entrants]
    result = Benchmark(entries, record)
    if given.out is not None:
        result.save(given.out, overwrite=given.overwrite)
    return result


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _check_names(kind: str, names: list[str]) -> None:
    if not names:
        raise InputError(f"The benchmark needs at least one {kind}.")
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f"More than one {kind} is called {name}. Give each once, and under its own name.")


def _kept_folder(out: PathLike | None, *, resume: bool, overwrite: bool) -> Path | None:
    if out is None:
        if resume:
            raise InputError("resume needs out, the folder of the earlier run.")
        return None
    if not (resume or overwrite) and any((as_path(out) / _KEPT).glob("*.npz")):
        raise InputError(f"{out} holds part of an earlier run. Pass --resume to go on, or --overwrite to start again.")
    return as_path(out) / _KEPT


def _entry(entrant: Entrant, trials: TrialSet, false_alarm_prob: float, kept: Path | None, *, resume: bool) -> Entry:
    key = hashlib.sha256(f"{entrant.name} {importlib.metadata.version('diffhci')}".encode()).hexdigest()[:12]
    path, label = kept and kept / f"{trials.digest}-{key}.npz", f"{entrant.name} on {trials.data_set.name}"
    if path and resume and path.exists():
        log.info(f"{label}: kept from the earlier run")
        return _scored(entrant, Scores(trials, Outcome.load(path), false_alarm_prob))
    try:
        # A reduction's warnings would be repeated for every trial.
        with quiet_log(), warnings.catch_warnings(action="ignore"), jax.enable_x64(False):
            outcome = run_entrant(entrant, trials)
    except InputError as error:
        return Entry(entrant.name, trials, None, f"Does not apply: {error}")
    except (Exception, SystemExit) as error:  # another's code may raise anything, and must not stop the rest
        log.warning(f"{label} failed: {type(error).__name__}: {error}")
        return Entry(entrant.name, trials, None, f"Failed: {type(error).__name__}: {error}", failed=True)
    if path:
        outcome.save(path)
    log.info(f"{label}: done")
    return _scored(entrant, Scores(trials, outcome, false_alarm_prob))


def _scored(entrant: Entrant, scores: Scores) -> Entry:
    if not scores.outcome.in_sigmas and (scores.trials.null_count + 2) * scores.false_alarm_prob < 1:
        note = "Does not apply: a Score's tail cannot be extrapolated, and there are too few nulls for this rate."
        return Entry(entrant.name, scores.trials, None, note)
    return Entry(entrant.name, scores.trials, scores)
