"""The manual's blocks of Python that take too long for tests/test_pages.py, run as they stand."""

import dataclasses
import shutil
import sys
import types
from pathlib import Path

import distributed
import numpy as np
import pytest
from astropy.io import fits
from numpyro.infer.util import log_density
from scipy import ndimage

import diffhci as dh
from tests import simulated_survey
from tests.io.test_wavefronts import MatchedNIRCam
from tests.learned.cubes import ANGLES, KNOWN, PSF, cube_of
from tests.manual import ROOT, run_block
from tests.synthetic import adi_cube, gaussian, kepler_offset, noise_map, spectral_cube
from tests.test_pages import assert_finds, empty_folder  # noqa: F401 (a fixture)

PLANET = dh.FixedSource((700.0, -500.0), 1e-4)


@pytest.fixture(scope="module")
def simulation():
    return dh.simulate(star_jy=0.36, rolls_deg=[0], planets=[PLANET])


def test_a_simulated_ground_telescope():
    assert_finds(run_block("benchmark", "GroundTelescope").shown, (200, 150), 2e-5, mas=20, rel=0.5)


def test_an_entrant_of_ones_own():
    rows = run_block("benchmark", "def classical", ndimage=ndimage).shown
    depth = dict(zip(rows["entrant"], rows["depth"], strict=True))
    assert depth["paco"] < depth["classical"]


def test_coming_from_spaceklip(simulation):
    simulation.save("stage2")
    assert_finds(run_block("coming-from", "stage2").result, PLANET.position_mas, PLANET.flux)


def test_coming_from_orbitize(data):
    shutil.copy(data / "orbits/tables/gj504b.csv", "GJ504.csv")
    posterior = run_block("coming-from", "GJ504").posterior
    assert np.median(posterior.draws["sma_au"]) == pytest.approx(47.4, rel=0.05)


def test_simulations(simulation):
    found = run_block("experiments", "9-POINT-CIRCLE")
    assert (len(dh.load("simulated").reference), found.older.observation.reference_age_days) == (9, 120)
    fits.writeto("psf.fits", PSF)
    names = {"visit": simulation, "ground_based": dh.read(cube_of(0), **KNOWN).science}
    added = run_block("experiments", "dh.inject", **names, planet=dh.FixedSource((100, 0), 7.0)).frames.data
    assert np.mean(np.sum(added - names["ground_based"].data, axis=(1, 2))) == pytest.approx(7 * PSF.sum(), rel=0.02)


def test_reading_a_visit_with_a_wavefront(simulation):
    simulation.save("mast")
    assert len(run_block("instruments", "backgrounds of both").visit.reference) == 1
    fits.writeto("ote_opd.fits", np.random.default_rng(0).normal(0, 50, (64, 64)), fits.Header({"BUNIT": "nm"}))
    assert run_block("instruments", "ote_opd").visit.science.wavefront is not None


def test_an_instrument_from_stpsf(simulation):
    """The stand-in has the packaged round mask's own arrays."""
    for path, name in zip(simulation.save("."), ("science_calints.fits", "ref1_calints.fits"), strict=True):
        path.rename(name)
    own = dh.Instrument.load("MASK335R")
    planes = [
        types.SimpleNamespace(name="Pupil", amplitude=own.pupil(256), opd=np.zeros((256, 256))),
        types.SimpleNamespace(name="MASK335R", nd_squares=True),
        types.SimpleNamespace(name="MASKRND", amplitude=own.lyot_stop(256)[::-1]),
    ]
    nircam = {"name": "NIRCam", "filter": "F444W", "image_mask": "MASK335R", "pupil_mask": "MASKRND", "options": {}}
    nircam = types.SimpleNamespace(**nircam, get_optical_system=lambda: types.SimpleNamespace(planes=planes))
    stpsf = types.SimpleNamespace(setup_sim_to_match_file=lambda path: nircam)
    assert_finds(run_block("instruments", "from_stpsf", stpsf=stpsf).result, PLANET.position_mas, PLANET.flux)
    nircam = run_block("instruments", "nircam.aperturename", nircam=MatchedNIRCam()).nircam
    assert (nircam.image_mask, nircam.aperturename) == ("MASKLWB", MatchedNIRCam.aperturename)


def test_several_methods_and_templates(monkeypatch):
    microns, reduce = np.array([1.0, 1.1, 1.2]), dh.reduce
    psfs = np.array([gaussian((17, 17), 8, 8, 1.4 * own) for own in microns])
    angles = np.linspace(-30, 30, 24)
    cube = spectral_cube(np.random.default_rng(0), psfs, microns, angles, [(14, 90, [60, 60, 60])], size=53)
    np.savetxt("l_dwarf.txt", [0.8, 0.9, 1.0])
    np.savetxt("t_dwarf.txt", [1.0, 0.1, 1.0])
    known = {"angles": angles, "psf": psfs, "wavelengths": microns, "pixel_scale_mas": 10, "nulls": 0}
    monkeypatch.setitem(vars(dh), "reduce", lambda cube, _, **options: reduce(cube, **known, **options))  # for the dots
    assert_finds(run_block("limits", "l_dwarf.txt", cube=cube).shown, (140, 0), 65)


def test_masses(simulation):
    grid = simulated_survey.write_grid(Path("grid.csv")).read_text().replace(",K", ",F444W")
    Path("model.AMES-Cond-2000.M-0.0.JWST.Vega").write_text(grid)
    result = simulation.reduce("klip")
    dh.Limits(dataclasses.replace(result.limits().map, epoch_mjd=59300.0)).save("2021.ecsv")
    run_block("masses", "to_mass", result=result)
    assert np.nanmin(dh.load("mass.ecsv").table()["mass_mjup"]) > 0
    assert dh.load("probability.fits").probability.max() > 0.5


def test_a_telescope_of_ones_own():
    shutil.copy(ROOT / "examples/own_telescope.toml", ".")
    assert_finds(run_block("extending", "own_telescope.toml").visit.reduce("klip"), (200, 100), 1e-3)


def test_a_nuller():
    assert np.linalg.norm(run_block("nulling", "NullingVisit").found.offset_mas - [100, 0]) < 5


def test_a_search_and_a_forecast():
    rng, elements = np.random.default_rng(0), (45.0, 0.1, 30.0, 30.0, 100.0, 0.3, 1.59, 11.6)
    maps = [noise_map(rng, mjd, [(elements, 8)], half=70) for mjd in (57000, 58500, 60000, 61500)]
    found = run_block("search", "found.differential", maps=maps).found
    np.testing.assert_allclose(found.tracks[0].offsets_mas[0], kepler_offset(elements, 57000), atol=15)
    posterior = dh.fit(maps, mass_msun=(1.59, 0.05), parallax_mas=11.6, sma_au=(30, 100))
    meaning = {"threshold_sigma": 5, "completeness": 0.5, "band": "K", "unit": "Jy"}
    dh.Limits(dh.LimitCurve(sep_mas=np.array([100.0, 2000]), flux_limit=np.ones(2), **meaning)).save("contrast.ecsv")
    forecast = run_block("orbits", "posterior.forecast", posterior=posterior, dates_mjd=[62000, 63000]).forecast
    assert forecast.chance.min() > 0.99


def test_a_disc():
    rng, turns = np.random.default_rng(5), np.radians(np.arange(0, 360, 2.0))
    ring = 400 * (np.cos(turns) + 1j * np.cos(np.radians(60)) * np.sin(turns)) * np.exp(1j * np.radians(40))
    cube = adi_cube(rng, ANGLES, [(abs(at), np.angle(at, deg=True), 2.5) for at in ring], size=121, star_xy=(60, 60))
    result = dh.reduce(cube, **KNOWN, rank=3, nulls=0)
    found = run_block("discs", "fit_disc", result=result, image=np.zeros(result.map.grid.shape))
    assert found.found.disc.radius_mas == pytest.approx(400, abs=5) and found.snr.shape == result.map.snr.shape
    model = run_block("discs", "disc_likelihood", result=result).model
    near, far = (log_density(model, (), {}, {"flux": 450.0, "radius_mas": mas})[0] for mas in (400.0, 370.0))
    assert near > far + 100


def test_a_survey_here_and_on_a_cluster(monkeypatch):
    target = simulated_survey.Target(5.0, 10.0, 1.0)
    simulated_survey.write_system(Path("targets/a"), np.random.default_rng(0), "a", target, [])
    simulated_survey.write_grid(Path("ames_cond.csv"))
    assert not run_block("survey", "occurrence.quantile").result.failed
    shutil.rmtree("survey")

    class SLURMCluster(distributed.LocalCluster):
        """A stand-in, whose one job is a thread of this process."""

        def __init__(self, **_):
            super().__init__(n_workers=0, threads_per_worker=1, processes=False, dashboard_address=None)

        def scale(self, jobs):
            super().scale(min(jobs, 1))

    monkeypatch.setitem(sys.modules, "dask_jobqueue", types.SimpleNamespace(SLURMCluster=SLURMCluster))
    run_block("survey", "SLURMCluster")
    assert dh.load("survey").table()["status"].tolist() == ["ok"]
