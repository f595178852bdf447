import dataclasses

import jax
import numpy as np
import pytest

import diffhci as dh
from diffhci.core.flux_groups import flux_groups
from diffhci.stacking import kernel
from diffhci.stacking.score import Stack, single_track_tail
from diffhci.stacking.space import visible_space
from diffhci.stacking.tracks import Searcher
from tests.synthetic import kepler_offset, noise_map

DATES = (58000, 58500, 59100, 59600, 60200)
SYSTEM = {"mass_msun": 1.0, "parallax_mas": 30.0, "sma_au": (5, 14)}
B, C = (9.0, 0.3, 50.0, 30.0, 100.0, 0.3, 1.0, 30.0), (11.0, 0.1, 150.0, 200.0, 20.0, 0.7, 1.0, 30.0)


def miss_mas(track, elements):
    return np.linalg.norm(track.offsets_mas - [kepler_offset(elements, mjd) for mjd in DATES], axis=-1).max()


@pytest.mark.parametrize("groups", [(0, 0, 0, 0, 0), (0, 1, 2, 3, 4), (0, 1, 0, 1, 1)])
def test_the_kernel_agrees_with_a_plain_loop(groups):
    rng = np.random.default_rng(0)
    maps = [noise_map(rng, mjd, sigma=1 + k, half=38 + k) for k, mjd in enumerate(DATES)]
    orbits = visible_space(maps, (5, 14), (1.0, 0.1), (30.0, 1.0)).draw(jax.random.key(0), 6, 7)
    scores = kernel.score_chunk(Stack.of(maps, groups), orbits, np.zeros(5))
    expected = np.zeros((6, 7))
    for s, o in np.ndindex(6, 7):
        elements = [float(e[o if len(e) == 7 else s]) for e in jax.tree.leaves(orbits)]
        b, a = np.zeros((2, 5))
        for m, group in zip(maps, groups, strict=True):
            x, y = np.round(m.grid.star_xy + kepler_offset(elements, m.epoch_mjd) * [-0.1, 0.1]).astype(int)
            if min(x, y) >= 0 and max(x, y) < len(m.b):
                b[group], a[group] = b[group] + m.b[y, x], a[group] + m.a[y, x]
        expected[s, o] = np.sum(np.maximum(b, 0)[a > 0] ** 2 / a[a > 0])
    assert expected.max() > 1
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-4)


def test_the_top_list_holds_the_best_of_every_chunk():
    maps = [noise_map(np.random.default_rng(k), mjd) for k, mjd in enumerate(DATES)]
    stack, space, key = Stack.of(maps, (0,) * 5), visible_space(maps, (5, 14), (1, 0), (30, 0)), jax.random.key(1)
    scores, orbits = kernel.scan(kernel.empty_top_list(), stack, space, key, np.array([0, 5]), np.zeros(5))
    banks = (space.draw(jax.random.fold_in(key, k), kernel.SHAPES, kernel.ORIENTATIONS) for k in range(5))
    everything = np.concatenate([kernel.score_chunk(stack, bank, np.zeros(5)).max(axis=1) for bank in banks])
    np.testing.assert_allclose(scores, np.sort(everything)[::-1][: kernel.TOP], rtol=1e-3)
    np.testing.assert_allclose(np.diag(kernel.score_chunk(stack, orbits, np.zeros(5)))[:20], scores[:20], rtol=1e-3)


def test_pacomes_published_threshold():
    assert single_track_tail(65**0.5, 31) == pytest.approx(2.87e-7, rel=0.25)


def test_refinement_reaches_the_exact_track():
    maps = [noise_map(np.random.default_rng(0), mjd, [(B, 4.0)], noise=1e-3) for mjd in DATES]
    best = dh.search(maps, nulls=0, **SYSTEM).tracks[0]
    assert miss_mas(best, B) < 0.5
    assert best.score == pytest.approx(4 * np.sqrt(5), rel=0.003)


def test_a_fixed_element_is_held_while_the_track_is_found(float64):
    circular, dates = (9.0, 0.0, *B[2:]), (58000, 58200, 58400)
    maps = [noise_map(np.random.default_rng(mjd), mjd, [(circular, 12.0)]) for mjd in dates]
    space = visible_space(maps, (5, 14), (1, 0), (30, 0), ecc=0.0)
    best = Searcher(maps, (0, 0, 0), space, 0, None).best_track(maps)
    assert not best.rivals[1].ecc.any()
    assert np.abs(best.offsets_mas - [kepler_offset(circular, mjd) for mjd in dates]).max() < 6


def test_two_faint_planets_are_found_in_turn_and_nothing_else_is():
    rng = np.random.default_rng(1)
    result = dh.search([noise_map(rng, mjd, [(B, 4.5), (C, 3.6)]) for mjd in DATES], nulls=30, **SYSTEM)
    assert miss_mas(result.tracks[0], B) < 20
    assert miss_mas(result.tracks[1], C) < 40  # a FWHM: at S/N 3.6, the first and last positions are loose
    assert (result.table()["false_alarm_prob"] < 0.01).tolist()[:3] == [True, True, False]
    assert result.table()["flux"][0] == pytest.approx(4.5, abs=1.4)


def test_empty_maps_give_no_detection():
    rng, chances = np.random.default_rng(2), []
    for seed in range(12):
        maps = [noise_map(rng, mjd) for mjd in DATES]
        chances.append(dh.search(maps, nulls=20, n_orbits=2**18, seed=seed, **SYSTEM).false_alarm_probs()[0])
    assert min(chances) > 0.005
    assert 0.2 < np.median(chances) < 0.8


def test_a_spike_in_one_epoch_is_flagged():
    rng = np.random.default_rng(3)
    maps = [noise_map(rng, mjd, [(B, 30.0 * (mjd == DATES[2]))]) for mjd in DATES]
    assert dh.search(maps, nulls=0, **SYSTEM).table()["flags"][0] == "one_epoch"


def test_flux_is_shared_only_within_a_band_and_a_physical_unit():
    plain = noise_map(np.random.default_rng(0), 58000)
    changes = [
        {},
        {"unit": "mJy"},
        {"band": "H"},
        {},
        {"unit": "PSF"},
        {"unit": "PSF"},
        {"throughput_corrected": False},
    ]
    maps = [dataclasses.replace(plain, **change) for change in changes]
    assert flux_groups(maps) == (0, 1, 2, 0, 3, 4, 5)
    assert flux_groups([dataclasses.replace(plain, unit=unit) for unit in ("", "", "counts", "counts")]) == (0, 1, 2, 3)
    assert flux_groups(maps[4:6], "common-flux") == (0, 0)
    with pytest.raises(dh.InputError, match="one band and one unit"):
        flux_groups(maps[:2], "common-flux")
