"""The jobs on real observations, with default settings. True values come from the data's READMEs."""

import functools

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from scipy import stats

import diffhci as dh
from diffhci.cli.main import main
from diffhci.core.sky import offset_from_polar
from tests.demo_check import NAMES, saved_positions
from tests.depth import klip_depth, map_depth
from tests.jwst_injection import calints, independent_optics, recover, spread_planets
from tests.synthetic import kepler_offset

pytestmark = pytest.mark.slow


def command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


@pytest.mark.longest
def test_planets_injected_into_g_7_34_come_back(data, tmp_path):
    science, reference = calints(data, 5), calints(data, 3)
    command("reduce", science, "--reference", reference, "--out", tmp_path / "clean")
    assert Table.read(tmp_path / "clean/candidates.ecsv")["false_alarm_prob"].min() > 0.01
    clean, optics = dh.read_map(tmp_path / "clean/likelihood.fits"), independent_optics(data)
    assert 0.85 < np.nanstd(clean.snr) < 1.15

    assert stats.gmean(klip_depth(data, 5, (3,), "F444W") / map_depth(clean)) > 2

    reduce = functools.partial(dh.reduce, calibration=dh.calibrate(reference))
    rng, misses, ratios = np.random.default_rng(0), [], []
    for _ in range(4):
        sep_mas, pa_deg, _ = spread_planets(rng, 5, 350, 2100)
        planets = list(zip(sep_mas, pa_deg, rng.permutation([10, 10, 15, 30, 100]), strict=True))
        miss, ratio, others = recover(reduce, clean, optics, science, tmp_path, planets)
        assert not others
        misses, ratios = [*misses, *miss], [*ratios, *ratio]
    print(
        f"20 planets: misses {np.sort(misses).round(2)} px, flux ratio {np.mean(ratios):.3f} +/- {np.std(ratios):.3f}"
    )
    # One planet lies on a 3-sigma dip of the real noise, and misses half a pixel: see docs/validation.md.
    assert np.sort(misses)[-2] < 0.5
    assert max(misses) < 0.75
    assert abs(np.mean(ratios) - 1) < 0.05


def test_a_crowded_field_is_listed_whole(data):
    """Thirty stars of S/N 10 to 100, at least two FWHM apart, where the filter's side lobes reach to six."""
    rng, places = np.random.default_rng(11), []
    while len(places) < 30:
        place = rng.uniform(-2200, 2200, 2)
        places += [place] * bool(500 < np.hypot(*place) < 2200 and all(np.hypot(*(place - p)) > 300 for p in places))
    science, reference = (dh.read(calints(data, number)).science for number in (5, 3))
    fluxes = dh.reduce(science, reference=reference, method="klip").map.sigma_at(places) * 10 ** rng.uniform(1, 2, 30)
    crowded = dh.inject(science, list(map(dh.FixedSource, places, fluxes, strict=True)))
    found = [c for c in dh.reduce(crowded, reference=reference, method="klip").candidates if c.false_alarm_prob < 0.01]
    near = np.linalg.norm([places - candidate.offset_mas for candidate in found], axis=-1) < 60
    print(f"{near.any(axis=0).sum()} of 30 found, and {np.sum(~near.any(axis=1))} invented")
    assert near.any(axis=0).sum() >= 27 and near.any(axis=1).all()


def test_a_planet_beside_au_mics_disc_is_the_only_detection(data):
    """The disc is edge on, at a position angle of 128.5 degrees."""
    planet = dh.FixedSource(offset_from_polar(1500.0, 160.0), 30e-6)
    result = dh.reduce(dh.inject(dh.read(calints(data, 1)).science, planet), reference=calints(data, 3))
    best, *others = result.candidates
    limit = np.median(
        result.map.at(result.limits().map.flux_limit, offset_from_polar(1000.0, np.r_[0:90:5, 180:270:5]))
    )
    print(f"{result.headline()} {result.extended.headline()} The limit at 1 arcsec is {1e6 * limit:.1f} uJy.")
    assert np.linalg.norm(best.offset_mas - planet.position_mas) < 30 and best.false_alarm_prob < 1e-6
    assert best.flux == pytest.approx(30e-6, rel=0.1)
    assert all(other.false_alarm_prob > 0.01 for other in others)
    assert result.extended.ring.inc_deg > 85 and result.extended.ring.pa_deg % 180 == pytest.approx(128.5, abs=1.5)
    assert limit < 25e-6


def test_hd_106906_b_in_miri(data):
    """By KLIP, which is quicker. The benchmarks have flip."""
    folder = data / "jwst/miri_f1140c"
    result = dh.reduce(folder / "jw01277019*", reference=folder / "jw01194015*", method="klip")
    best, *others = result.candidates
    print(result.headline())
    assert best.sep_mas == pytest.approx(7110, abs=30)
    assert best.pa_deg == pytest.approx(307.5, abs=0.3)
    assert best.false_alarm_prob < 1e-4
    assert all(other.false_alarm_prob > 0.01 for other in others)


def test_hip_65426_b_is_the_best_candidate_and_no_side_lobe_is_listed(data):
    result = dh.reduce(data / "jwst/hip65426/hip65426_f444w_mask335r.fits", reference=calints(data, 3), angles=0)
    frames = result.frames
    corner = (
        160 - frames.shape[0] // 2 - np.array([0, 1])
    )  # the star fits at (159.8, 159.35), so the cut is round (160, 159)
    best, *others = (frames.pixel(candidate.offset_mas)[0] + corner for candidate in result.candidates)
    print(f"{result.headline()} At pixel {best.round(2)}; {len(others)} other candidates.")
    assert np.linalg.norm(best - [153.7, 170.7]) < 1
    assert result.candidates[0].flux == pytest.approx(135e-6, rel=0.15)
    lobes = best + np.array([(x, y) for x in (-6.3, 6.3) for y in (-11, 11)] + [(-12.7, 0), (12.7, 0)])
    assert all(np.linalg.norm(lobes - other, axis=1).min() > 3 for other in others)


def test_klip_takes_both_rolls_and_a_library_in_f356w(data):
    files = [calints(data, number, "F356W") for number in (3, 4, 5, 6)]
    visit = dh.read([*files, calints(data, 5)], filter="F356W", target="G-7-34")
    at, flux = np.array([-600.0, 750.0]), 2e-5
    light = dh.Scene(dh.optical_response(visit.science), [dh.FixedSource(at, flux)])(visit.science)
    result = dh.reduce(visit.science.replace(data=visit.science.data + light), reference=visit.reference, method="klip")
    assert len(visit.science) == len(visit.reference) == 2
    assert np.linalg.norm(result.candidates[0].offset_mas - at) < 10
    assert result.candidates[0].flux == pytest.approx(flux, rel=0.1)
    assert all(candidate.false_alarm_prob > 0.01 for candidate in result.candidates[1:])


def test_hd_95086_b_through_four_epochs(data, tmp_path):
    dates = (57539, 57883, 58124, 58586)
    pixels = np.array([(34.81, 19.73), (34.08, 19.64), (33.44, 20.12), (31.99, 20.60)])
    for k, mjd in enumerate(dates):
        options = f"--method residual --fwhm-mas 57 --pixel-scale-mas 12.25 --star-xy 62 62 --mjd {mjd}".split()
        command("reduce", data / f"orbits/images/hd95086_epoch{k}.fits", *options, "--out", tmp_path / f"{k}")
    maps, star = sorted(tmp_path.glob("?/likelihood.fits")), ["--mass-msun", 1.59, 0.05, "--parallax-mas", 11.6, 0.03]
    assert not fits.getheader(maps[0], "FLUX")["THRUCORR"]
    command("search", *maps, *star, "--sma-au", 30, 100, "--out", tmp_path / "search")
    command("fit", *maps, *star, "--out", tmp_path / "fit")

    def miss(offsets_mas):
        return np.linalg.norm(62 + offsets_mas * np.array([-1, 1]) / 12.25 - pixels, axis=-1)

    best = Table.read(tmp_path / "search/tracks.ecsv")[0]
    track = miss(np.array([kepler_offset([best[name] for name in NAMES], mjd) for mjd in dates]))
    draws = miss(saved_positions(tmp_path / "fit/posterior.nc", dates))
    print(f"track misses {track.round(2)} px; 99% of draws within {np.quantile(draws, 0.99, axis=0).round(2)} px")
    assert track.max() < 1
    assert best["false_alarm_prob"] < 1e-6
    assert np.quantile(draws, 0.99, axis=0).max() < 1


def test_octofitters_example_gives_the_planet_and_not_the_decoy(data):
    pixels = [(160.56, 73.03), (161.27, 80.03), (153.15, 117.90), (64.23, 137.78), (61.77, 135.93)]
    with fits.open(data / "orbits/images/octofitter_example_5epochs.fits") as hdus:
        maps = [
            dh.reduce(hdu.data.astype(float), method="residual", fwhm_mas=120, pixel_scale_mas=10, mjd=50000 + day)
            for hdu, day in zip(hdus, (1238.6, 1584.7, 3220.0, 7495.9, 7610.4), strict=True)
        ]
    result = dh.search(maps, mass_msun=(2.0, 0.1), parallax_mas=(45, 0.02), sma_au=(5, 30))
    miss = np.linalg.norm(100 + result.tracks[0].offsets_mas * [-0.1, 0.1] - pixels, axis=1)
    print(result.headline(), f"It misses by {miss.round(2)} px.")
    assert miss.max() < 1.5  # the FWHM is 12, and the decoy 45 away
    assert result.tracks[0].flags() == []
    assert (result.false_alarm_probs() < 0.01).tolist() == [True, False, False, False]
