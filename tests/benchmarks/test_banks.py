"""Banks: what random orbits lose in them, and their size and time against regular grids."""

import math

import jax
import numpy as np
import pytest

import diffhci as dh
from diffhci.stacking.design import Designer
from diffhci.stacking.mismatch import Sensitivity
from diffhci.stacking.polar import pixel_mismatch
from diffhci.stacking.space import visible_space
from tests.benchmarks.regular_grid import GridCoverage, tuned_grid
from tests.benchmarks.test_speed import timed
from tests.sequences import random_elements, sequence
from tests.stacking.twin import losses

# Days, the maps' radius in pixels of a quarter FWHM, semi-major axes, mass, parallax, and a grid too coarse for it.
CASES = {
    "short arc": (np.linspace(0, 1800, 10), 96, (10, 100), (1.6, 0.1), 9.3, (18, 4, 10, 2, 16, 3, 1)),
    "five epochs": ([0, 500, 1100, 1600, 2200], 40, (5, 14), (1, 0), 30, (6, 6, 6, 2, 16, 6, 1)),
    "demo": ([0, 250, 500, 800, 1050, 1300, 1600], 66, (3, 30), (0.9, 0.04), 48, (21, 8, 12, 5, 24, 14, 1)),
    "K-Stacker 2018": (np.linspace(0, 1100, 10), 80, (0.9, 7.5), (1, 0), 100, (48, 12, 18, 12, 36, 21, 1)),
}


def case(name, count):
    days, half, sma_au, mass, parallax, start = CASES[name]
    maps, rng = sequence(0, dates=58000 + np.array(days), half=half), np.random.default_rng(1)
    orbits = [random_elements(rng, sma_au, rng.normal(*mass), parallax) for _ in range(count)]
    return maps, orbits, (sma_au, mass, parallax), start


def before_sampling(loss):
    """What is left for the orbits, once the tables' sampling has had its share."""
    mismatch = -math.log1p(-loss)
    return -math.expm1(pixel_mismatch(mismatch) - mismatch)


@pytest.mark.parametrize(
    ("name", "loss", "probed"),
    [
        *((name, 0.2, True) for name in CASES),
        ("short arc", 0.05, True),
        ("five epochs", 0.1, False),
        ("demo", 0.2, False),
        ("K-Stacker 2018", 0.2, False),
    ],
)
def test_random_orbits_keep_their_signal(name, loss, probed):
    maps, orbits, (sma_au, mass, parallax), _ = case(name, 1500)
    designer = Designer(visible_space(maps, sma_au, mass, (parallax, 0)), Sensitivity.of(maps, (0,) * len(maps)), 0)
    bank = designer.design(loss, **({} if probed else {"max_probed": 0})).bank
    lost = losses(maps, orbits, bank, enough=before_sampling(loss))
    beyond = np.mean(lost > before_sampling(loss))
    print(f"\n{name}, loss {loss}, probed {probed}: {bank.n_orbits:.2e} orbits; {beyond:.2%} of {len(lost)} lose more")
    assert beyond < 0.01


NARROW = pytest.mark.xfail(reason="in a narrow range, a tuned grid is nearly as even on the sky as the bank")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[NARROW] * (k < 2)) for k, name in enumerate(CASES)])
def test_against_the_best_regular_grid(name):
    maps, orbits, (sma_au, mass, parallax), start = case(name, 600)
    grid = tuned_grid(GridCoverage(maps, orbits, sma_au, mass, parallax, before_sampling(0.2)), 0.005, start)
    options, found = {"sma_au": sma_au, "mass_msun": mass, "parallax_mas": parallax}, []
    jax.clear_caches()

    def seconds(**bank):
        return timed(lambda: found.append(dh.search(maps, **options, **bank)))[1]

    cold, _ = seconds(), dh.search(maps, **options, grid=grid, nulls=0)
    warm = seconds(), seconds(grid=grid)
    ours, theirs = (result.record.settings["n_orbits"] for result in found[1:])
    print(
        f"\n{name}: {ours:.2e} orbits against {theirs:.2e} in the grid {grid}, {theirs / ours:.1f}x; "
        f"with 100 nulls, {warm[0]:.1f} CPU-s against {warm[1]:.1f}, and {cold:.0f} cold"
    )
    assert theirs > 10 * ours
    assert warm[0] < warm[1]
