"""``survey``: many systems, on a cluster, to one table and an occurrence rate."""

import collections
import functools
import glob
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diffhci.core.checks import check_count, numbers
from diffhci.core.errors import InputError
from diffhci.core.keywords import takes
from diffhci.core.quantities import plain_units
from diffhci.inference.evolution import Evolution
from diffhci.io.paths import expand
from diffhci.io.store.folder import as_path
from diffhci.pipeline.epoch.limit_options import LimitOptions
from diffhci.pipeline.orbit.flux_models import Photometric
from diffhci.pipeline.result import Record, log
from diffhci.surveys.cluster import check_cluster, open_pool
from diffhci.surveys.epoch import do_epoch
from diffhci.surveys.keywords import SurveyKeywords
from diffhci.surveys.masses import do_masses, masses_key
from diffhci.surveys.members import Member, mark_duplicates
from diffhci.surveys.occurrence import Occurrence
from diffhci.surveys.plan import plan_system
from diffhci.surveys.pools import Failure, Pool
from diffhci.surveys.population import BOX, PlanetPopulation
from diffhci.surveys.result import EPOCHS, Survey, check_resumable, survey_table
from diffhci.surveys.store import Unit, key

_LEAST_DEPTH = 1e-3  # in fully searched stars: with fewer, the data say nothing of the rate
_MOST_NAMED = 3


@plain_units
@takes(SurveyKeywords)
def survey(given: SurveyKeywords) -> Survey:
    """Reduce every epoch of many systems, and infer how common planets are. Run again, it does only what is missing.

    A system that fails stops no other. Its cause is in the table, and the result's ``failed`` is then true.

    Returns:
        A row for each system, with its candidates and limits, and the posterior of the occurrence rate.
    """
    check_cluster(given.scheduler, given.workers)
    check_count(0, nulls=given.nulls)
    # A threshold for the whole field is what makes the number of false alarms known.
    numbers(given.false_alarm_prob, "false_alarm_prob", [1], "a probability")
    wanted = LimitOptions(given.completeness, given.false_alarm_prob, given.injections, given.seed)
    settings: dict[str, Any] = {"nulls": given.nulls, "injections": wanted.count}
    settings |= {"completeness": given.completeness, "false_alarm_prob": given.false_alarm_prob}
    population, sep_mas = PlanetPopulation.of(given.mass_mjup, given.sma_au, given.slopes), _separations(given.sep_mas)
    grid, folder, record = _grid(given.evolution), as_path(given.out).absolute(), Record("survey", given.seed)
    members = [Member(file) for file in _files(given.systems, record)]
    check_resumable(as_path(given.out), overwrite=given.overwrite)
    record.settings = settings | population.labels() | {"evolution": getattr(grid, "name", None), "out": folder}
    (folder / EPOCHS).mkdir(parents=True, exist_ok=True)

    with open_pool(given.scheduler, given.workers, folder / EPOCHS) as pool:
        with record.timed("read"):
            _plan(members, pool, {"settings": settings, "seed": given.seed, "grid": grid}, record)
        with record.timed("epochs"):
            _do_epochs(members, pool, folder, record)
        for warning in mark_duplicates(members):
            record.warn(warning)
        with record.timed("masses"):
            _do_masses(members, pool, folder, population, record)
    _report(members, record)
    occurrence, in_box, no_rate = _rate(members, population, record)
    result = Survey(survey_table(members, in_box, sep_mas), occurrence, no_rate, members, record)
    check_resumable(as_path(given.out), overwrite=given.overwrite)  # hours may have passed
    result.save(given.out, overwrite=True)
    return result


def _separations(sep_mas: Any) -> list[float]:
    values = sorted(set(numbers(sep_mas, "sep_mas", range(1, 51), "1 to 50 separations")))
    if values[0] <= 0:
        raise InputError(f"sep_mas is {sep_mas!r}, but separations are positive.")
    return values


def _grid(evolution: Any) -> Path | Evolution | None:
    """Return the evolutionary grid, or its path. A file is read here only to refuse a bad one at once."""
    if evolution is None:
        return None
    loaded = Photometric(evolution).loaded
    return as_path(evolution).absolute() if isinstance(evolution, str | os.PathLike) else loaded


def _files(systems: Any, record: Record) -> list[Path]:
    items = [systems] if isinstance(systems, str | os.PathLike) else list(systems)
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise InputError("systems must be one or more SYSTEM.toml files, or patterns of them.")
    files: dict[Path, Path] = {}
    for item in items:
        for file in expand(item) if glob.has_magic(str(item)) else [as_path(item)]:
            if files.setdefault(file.resolve(), file) is not file:
                record.warn(f"{file} is given twice, and counts once.")
    return list(files.values())


def _plan(members: Sequence[Member], pool: Pool, options: Mapping[str, Any], record: Record) -> None:
    """Plan each system on the workers, since that reads every file, and since a prior would start JAX here."""
    tasks = {k: functools.partial(plan_system, member.file.absolute(), **options) for k, member in enumerate(members)}
    for k, plan in sorted(pool.run(tasks), key=lambda pair: pair[0]):
        if isinstance(plan, Failure):
            members[k].error = plan.cause
        else:
            members[k].plan = plan
            record.input_sha256 |= {str(file): checksum for file, checksum in plan.sha256.items()}


def _findings(
    units: Mapping[str, Unit], labels: Mapping[str, str], pool: Pool, kind: str, record: Record
) -> dict[str, Any]:
    """Return each unit's finding: from the store where it is finished, and else by running it."""
    findings = {name: finding for name, unit in units.items() if (finding := unit.stored()) is not None}
    missing = {name: unit for name, unit in units.items() if name not in findings}
    record.diagnostics |= {f"{kind}_reused": len(findings), f"{kind}_run": len(missing)}
    if units:
        log.info("%s: %d are finished already, and %d are to do.", kind.capitalize(), len(findings), len(missing))
    for name, finding in pool.run(missing):
        findings[name] = finding
        if kind == EPOCHS:
            outcome = f"failed. {finding.cause}" if isinstance(finding, Failure) else "done."
            log.info("%d of %d, %s: %s", len(findings), len(units), labels[name], outcome)
    return findings


def _do_epochs(members: Sequence[Member], pool: Pool, folder: Path, record: Record) -> None:
    plans = [(own, member) for member in members if member.plan for own in member.plan.epochs]
    plans.sort(key=lambda pair: -pair[0].input_bytes)  # so that none is left to run alone at the end
    units = {own.key: Unit(folder / EPOCHS / own.key, functools.partial(do_epoch, own)) for own, _ in plans}
    labels = {own.key: f"epoch {own.epoch.number} of {member.name}" for own, member in plans}
    pool.make_room(next((own.input_bytes for own, _ in plans if units[own.key].stored() is None), 0))
    findings = _findings(units, labels, pool, EPOCHS, record)
    for member in members:
        member.findings = [findings[own.key] for own in member.plan.epochs] if member.plan else []
    record.diagnostics["epochs_cpu_s"] = round(sum(f["cpu_s"] for f in findings.values() if isinstance(f, dict)), 1)


def _do_masses(
    members: Sequence[Member], pool: Pool, folder: Path, population: PlanetPopulation, record: Record
) -> None:
    units, wanted = {}, []
    for member, plan in ((m, m.plan) for m in members if m.plan and m.status == "ok"):
        if plan.lacking:
            member.left_out = plan.lacking
            continue
        name = f"masses/{key(masses_key(plan, population, record.seed), [f['candidates'] for f in member.findings])}"
        epochs = [(folder / EPOCHS / e.key, f["candidates"]) for e, f in zip(plan.epochs, member.findings, strict=True)]
        units[name] = Unit(folder / name, functools.partial(do_masses, plan, epochs, population))
        wanted.append((member, name))
    findings = _findings(units, {}, pool, "masses", record)
    for member, name in wanted:
        if not isinstance(finding := findings[name], Failure):
            member.masses, member.masses_folder = finding, name
            if finding["heaviest_mjup"] < 0.99 * population.mass.high:
                member.left_out = f"At its age the grid ends at {finding['heaviest_mjup']:.3g} MJup. Lower --mass-mjup."
        elif finding.bad_input:
            member.left_out = finding.cause
        else:
            member.error = finding.cause


def _report(members: Sequence[Member], record: Record) -> None:
    """Record the systems' failures, warnings and counts.

    Each epoch's own warnings go to the report and the summary. There may be too many for the terminal.
    """
    for member in members:
        if member.errors:
            record.warn(f"{member.label} failed, and is left out. {' '.join(member.errors)}")
    own = [f"{member.label}: {warning}" for member in members for warning in member.warnings()]
    if own:
        log.warning("The systems have %d warnings of their own, which the report lists.", len(own))
    record.warnings += own
    done = [finding for member in members if member.status == "ok" for finding in member.findings]
    record.diagnostics["expected_false_alarms"] = math.fsum(finding["false_alarms"] for finding in done)
    record.diagnostics["systems"] = dict(collections.Counter(member.status for member in members))


def _rate(
    members: Sequence[Member], population: PlanetPopulation, record: Record
) -> tuple[Occurrence | None, dict[tuple[int, int], float], str]:
    """Return the occurrence posterior and each object's chance of being in the box; or why there is none."""
    counted = {place: member.masses for place, member in enumerate(members) if member.masses and member.counted}
    reasons = collections.defaultdict(list)
    for member in (member for member in members if member.left_out):
        reasons[member.left_out].append(member.name)
    if not counted:
        return None, {}, " ".join(list(reasons)[:_MOST_NAMED]) or "No system was finished."
    for reason, names in reasons.items():
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        record.warn(f"The rate leaves out {', '.join(names[:_MOST_NAMED])}{more}. {reason}")
    depths = np.array([masses["depth"] for masses in counted.values()])
    if depths[:, BOX].sum() < _LEAST_DEPTH:
        return None, {}, f"No planet of {population} could have been found. Choose another --mass-mjup or --sma-au."
    objects = {(place, number): seen for place in counted for number, seen in members[place].objects().items()}
    # The first sighting stands for an object, since the best of several would be biased bright.
    densities = [counted[place]["epochs"][e]["densities"][k] for (place, _), ((e, k), *_) in objects.items()]
    noise = [min(members[p].candidates[e][k]["noise_density"] for e, k in seen) for (p, _), seen in objects.items()]
    occurrence = Occurrence(population, depths, np.reshape(densities, (-1, 9)), np.array(noise), record.seed)
    record.diagnostics["occurrence"] = occurrence.summary()
    return occurrence, dict(zip(objects, occurrence.in_box_prob.tolist(), strict=True)), ""
