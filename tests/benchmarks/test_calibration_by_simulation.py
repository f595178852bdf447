"""Simulation-based calibration of ``fit`` (Talts et al. 2018, arXiv:1804.06788), for maps with non-detections.

Each system's ranks are kept in the folder ``DIFFHCI_SBC``, if that is set, so a stopped run goes on where it was.
"""

import json
import os
import time
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
from scipy import stats

import diffhci as dh
from diffhci.core.limits import LimitCurve, LimitMap
from diffhci.core.sky import SkyGrid
from tests.demo_check import NAMES
from tests.synthetic import kepler_offset, noise_map

SYSTEMS = int(os.environ.get("DIFFHCI_SBC_SYSTEMS", 240))
MAP_DATES, CURVE_DATE, IMAGE_DATE = (58000, 58700, 59500, 60400), 59000.0, 61200.0
SMA_AU, MOST_FLUX, GRID = (4.0, 11.0), 7.0, SkyGrid((61, 61), (30, 30), 10.0)
LABELS = {"threshold_sigma": 3.0, "completeness": 0.5, "band": "K", "unit": "Jy"}


def curve_limit(offset_mas):
    sep_mas = np.linalg.norm(offset_mas, axis=-1)
    return np.where((sep_mas > 119) & (sep_mas < 404), 8 * (3 / 8) ** ((sep_mas - 120) / 280), np.inf)


def image_limit(offset_mas):
    """Deeper to the east."""
    sep_mas = np.linalg.norm(offset_mas, axis=-1)
    return np.where((sep_mas > 90) & (sep_mas < 290), 5 * np.exp(-offset_mas[..., 0] / 400), np.inf)


def limits():
    plane = image_limit(GRID.offsets_mas())
    return [
        LimitCurve(sep_mas=np.array([120.0, 400]), flux_limit=np.array([8.0, 3]), epoch_mjd=CURVE_DATE, **LABELS),
        LimitMap(flux_limit=np.where(np.isfinite(plane), plane, np.nan), grid=GRID, epoch_mjd=IMAGE_DATE, **LABELS),
    ]


def unseen_system(rng):
    """From the prior, given that both shallow visits missed it."""
    while True:
        angles = np.degrees(np.arccos(rng.uniform(-1, 1))), *rng.uniform(0, 360, 2)
        shape = np.exp(rng.uniform(*np.log(SMA_AU))), rng.uniform()
        elements, flux = (*shape, *angles, rng.uniform(), rng.normal(1, 0.05), 30.0), rng.uniform(0, MOST_FLUX)
        depths = curve_limit(kepler_offset(elements, CURVE_DATE)), image_limit(kepler_offset(elements, IMAGE_DATE))
        if all(3 * flux / depth + rng.normal() < 3 for depth in depths):
            return elements, flux


def one_system(seed):
    rng, start = np.random.default_rng([7, seed]), time.process_time()
    elements, flux = unseen_system(rng)
    maps = [noise_map(rng, mjd, [(elements, flux)], half=30) for mjd in MAP_DATES]
    known = {"mass_msun": (1, 0.05), "parallax_mas": 30, "sma_au": SMA_AU}
    posterior = dh.fit(maps, limits=limits(), priors={"flux": dist.Uniform(0, MOST_FLUX)}, seed=seed, **known)
    truth = dict(zip((*NAMES[:-1], "flux"), (*elements[:-1], flux), strict=True))
    ranks = {name: np.mean(posterior.draws[name] < value) for name, value in truth.items()}
    for label, mjd in (("middle", 59200), ("last", IMAGE_DATE)):
        below = np.mean(posterior.predict(mjd).offsets_mas < kepler_offset(elements, mjd), axis=0)
        ranks |= {f"east_{label}": below[0], f"north_{label}": below[1]}
    seen = np.isfinite([m.sigma_at(kepler_offset(elements, m.epoch_mjd)) for m in maps])
    facts = {"snr": flux * np.sqrt(seen.sum()), "log_evidence": posterior.evidence.log, "ess": posterior.ess}
    facts |= {"r_hat": posterior.r_hat, "warned": bool(posterior.record.warnings)}
    return facts | {"ranks": ranks, "cpu_s": time.process_time() - start}


def test_ranks_are_uniform(tmp_path):
    folder = Path(os.environ.get("DIFFHCI_SBC", tmp_path))
    folder.mkdir(exist_ok=True)
    for seed in range(SYSTEMS):
        if not (file := folder / f"{seed}.json").exists():
            file.with_suffix(".part").write_text(json.dumps(one_system(seed)))
            file.with_suffix(".part").replace(file)
    rows = [json.loads((folder / f"{seed}.json").read_text()) for seed in range(SYSTEMS)]
    cpu_s, worst = [row["cpu_s"] for row in rows], []
    print(f"\n{sum(cpu_s) / 60:.0f} CPU-minutes; the first took {cpu_s[0]:.0f} s, the median {np.median(cpu_s):.1f}")
    print(
        f"{sum(row['warned'] for row in rows)} warned; {sum(row['r_hat'] > 1.01 for row in rows)} with R-hat over 1.01"
    )
    # Sets that the data alone pick out must be uniform too.
    for name, (low, high) in {"all": (-np.inf, np.inf), "faint": (-np.inf, 3), "secure": (3, np.inf)}.items():
        chosen = [row["ranks"] for row in rows if low <= row["log_evidence"] < high]
        ranks = {key: np.array([row[key] for row in chosen]) for key in chosen[0]}
        p_values = {key: round(stats.kstest(values, "uniform").pvalue, 3) for key, values in ranks.items()}
        inside = [np.mean(abs(np.array(list(ranks.values())) - 0.5) < half) for half in (0.34, 0.475)]
        print(f"{name}, {len(chosen)} systems: 68% and 95% intervals hold {np.round(inside, 3)}; p-values {p_values}")
        worst.append(min(p_values.values()) * len(p_values))
    assert min(worst) > 0.01
