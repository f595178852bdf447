"""A finished demo against its truth, from the saved files alone."""

import json

import arviz
import numpy as np
from astropy.table import Table

from tests.synthetic import kepler_offset

NAMES = ("sma_au", "ecc", "inc_deg", "aop_deg", "pan_deg", "tau", "mtot_msun", "parallax_mas")


def saved_positions(path, dates, step=2):
    with arviz.from_netcdf(path) as tree:
        elements = np.stack([tree.posterior[name].values.ravel()[::step] for name in NAMES], axis=1)
    return np.array([[kepler_offset(row, mjd) for mjd in dates] for row in elements])


def check_demo(folder):
    """Asserts what must hold for every seed, and returns the figures."""
    truth, summary = (json.loads((folder / name).read_text()) for name in ("truth.json", "summary.json"))
    true_mas = [kepler_offset([truth[name] for name in NAMES], mjd) for mjd in truth["epochs_mjd"]]
    ranks = np.mean(saved_positions(folder / "posterior.nc", truth["epochs_mjd"]) < true_mas, axis=0)
    with arviz.from_netcdf(folder / "posterior.nc") as tree:
        flux_rank = float((tree.posterior["flux"] < truth["flux"]).mean())
    singles = [Table.read(path)["false_alarm_prob"][0] for path in folder.glob("epoch-*/candidates.ecsv")]
    track = Table.read(folder / "tracks.ecsv")[0]
    figures = {
        "position ranks": (float(ranks.min()), float(ranks.max())),
        "flux rank": flux_rank,
        "r_hat": summary["diagnostics"]["fit"]["max_r_hat"],
        "score": float(track["score"]),
        "track false alarm": float(track["false_alarm_prob"]),
        "lowest single-visit false alarm": float(min(singles)),
    }
    print(figures)
    assert len(singles) == len(truth["epochs_mjd"])
    assert track["false_alarm_prob"] < 0.01
    assert 0.005 < min(ranks.min(), flux_rank) <= max(ranks.max(), flux_rank) < 0.995
    assert figures["r_hat"] < 1.01
    return figures
