"""The examples of the paper's experiments at full size, and the same experiments on real frames."""

import runpy
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pytest

import diffhci as dh
from diffhci import experiments
from diffhci.core.sky import offset_from_polar
from tests.depth import map_depth
from tests.jwst_injection import calints

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture(scope="module")
def real(data):
    """G 7-34's first roll in F444W, and HIP 17695's as its reference."""
    return dh.read([calints(data, 5), calints(data, 3)], target="G-7-34")


def mean_depths(table, label):
    """The geometric mean over the rings, for each value of a column."""
    return {value: geometric_mean(table["depth_jy"][table[label] == value].tolist()) for value in table[label].tolist()}


def test_the_noise_floor_falls_outwards(example):
    assert np.all(np.diff(example("paper/noise_floor")["table"]["depth_jy"]) < 0)


def test_a_simulation_of_the_real_exposure_has_its_noise_floor(real):
    """The star's flux is set from its halo, through the ratio of the two frames' sums."""
    unit = dh.simulate(star_jy=1, exposure_s=1781, rolls_deg=real.science.angle_deg, references=0)
    twin = dh.simulate(unit.observation, star_jy=float(real.science.data.sum() / unit.science.data.sum()))
    measured, simulated = (experiments.noise_floor(each.science) for each in (real, twin))
    print("\nreal", *measured["depth_jy"], "\nsimulated", *simulated["depth_jy"], twin.observation.star_jy)
    assert np.array(simulated["depth_jy"]) == pytest.approx(np.array(measured["depth_jy"]), rel=0.15)


def test_the_stability_limit_is_near_the_published_contrast_of_klip(example):
    """Carter et al. (2023) reach about 1e-5 at 1 arcsec on HIP 65426, with two rolls and nine dithers."""
    table = example("paper/stability_limit")["tables"]["9-POINT-CIRCLE"]
    assert 0.5e-5 < table["contrast"][table["sep_mas"] == 1000][0] < 2e-5


def test_a_repeating_drift_lowers_the_stability_limit():
    options = {"star_jy": 0.36, "dither": "9-POINT-CIRCLE", "sep_mas": [750, 1000, 1500]}
    fresh = experiments.stability_limit(draws=10, **options)
    repeating = experiments.stability_limit(drift_repeats=True, **options)
    repeating.pprint_all()
    assert np.all(repeating["depth_jy"] < fresh["depth_jy"] / 2)


def test_flip_goes_below_the_stability_limit():
    """With the same rolls and dithers. The limit has no noise, and ``flip`` has all of it."""
    options = {"star_jy": 0.36, "reference_jy": 1.0, "dither": "9-POINT-CIRCLE"}
    for repeats in (False, True):
        limit = experiments.stability_limit(draws=20, drift_repeats=repeats, **options)["depth_jy"]
        maps = [dh.simulate(drift_repeats=repeats, seed=seed, **options).reduce().map for seed in range(3)]
        ours = np.sqrt(np.mean([map_depth(likelihood) ** 2 for likelihood in maps], axis=0))
        print(f"\ndrift repeats {repeats}: limit {(1e6 * limit.value).round(2)}, flip {(1e6 * ours).round(2)} uJy")
        # A drift that repeats lets noise-free KLIP come near the noise floor from 0.75 arcsec on.
        assert np.all((ours < limit.value)[: 2 if repeats else 5])


def test_wavefronts_and_calibration_matter_and_the_stars_position_does_not(example):
    depth = mean_depths(example("paper/ablation")["table"], "without")
    print({name: round(value / depth["nothing"], 2) for name, value in depth.items()})
    assert depth["star position"] == pytest.approx(depth["nothing"], rel=0.25)
    assert all(depth[name] > 1.3 * depth["nothing"] for name in ("wavefront before", "wavefront after", "stage 1"))


def test_real_frames_need_the_calibration(real):
    depth = mean_depths(experiments.ablation(real.science, real.reference), "without")
    print({name: round(value / depth["nothing"], 2) for name, value in depth.items()}, depth["nothing"])
    assert depth["stage 1"] > 1.5 * depth["nothing"]


def test_the_experiments_depth_is_that_of_a_whole_reduction(real):
    table = experiments.snr_by_iteration(real.science, real.reference)
    table.pprint_all()
    result = dh.reduce(real.science, reference=real.reference, method="flip-paper")
    rows = table[table["step"] == result.record.settings["stopping step"]]
    fluxes = result.map.at(
        result.map.flux, offset_from_polar(np.array(rows["sep_mas"])[:, None], np.arange(0, 360, 10))
    )
    ratio = np.array(rows["depth_jy"]) / (5 * np.sqrt(np.mean(fluxes**2, axis=1)))
    print("over reduce's depth:", ratio)
    assert np.exp(np.mean(np.log(ratio))) == pytest.approx(1, abs=0.25)


def test_snr_rises_while_the_planets_fade(example):
    table = example("paper/snr_by_iteration")["table"]
    first, best = (table[table["step"] == step] for step in (0, table.meta["best_step"]))
    assert np.all(best["snr"] > first["snr"]) and np.all(best["throughput"] < first["throughput"])


def test_only_rates_wrong_by_orders_of_magnitude_matter(example):
    depth = mean_depths(example("paper/learning_rates")["table"], "factor")
    print({factor: round(value / depth[1], 2) for factor, value in depth.items()})
    assert [depth[0.5], depth[2]] == pytest.approx([depth[1]] * 2, rel=0.4)
    assert min(depth[0.01], depth[100]) > 2 * depth[1]


def test_two_rolls_see_deeper_than_one(example):
    depth = mean_depths(example("paper/one_roll_or_two")["table"], "rolls")
    assert depth[2] < depth[1]


def test_an_old_reference_costs_klip_more_than_the_default_method(example):
    tables = example("paper/reference_age")["tables"]
    klip, default = (mean_depths(table, "age_days") for table in tables.values())
    assert klip[120] > 2 * klip[0]
    assert default[120] < klip[120]


def test_the_snr_map_peaks_at_the_planet(example):
    result = example("paper/snr_map")["result"]
    assert np.linalg.norm(result.peak_mas - (420, -700)) < 63


def test_no_predicted_contrast_is_below_the_noise_floor(example):
    names = example("predict_contrast")
    floor = experiments.noise_floor(names["plain"].science, sep_mas=[500, 1000, 1500], star_jy=0.36)["contrast"]
    assert all(np.all(contrast > floor) for contrast in names["contrasts"].values())
