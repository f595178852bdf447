import jax
import jax.numpy as jnp
import numpy as np
import pytest
from astropy.io import fits

import diffhci as dh
from diffhci.core.frames import Frames
from diffhci.detection.field import Field
from diffhci.optics.response import MeasuredResponse
from diffhci.speckles.klip import AngularKlip, _subtract_own_modes, leading_projector
from tests.synthetic import adi_cube

GEOMETRY = {"fwhm_mas": 40, "pixel_scale_mas": 10}
ANGLES = np.linspace(-30, 40, 24)


def test_the_projectors_derivative_survives_equal_eigenvalues(float64):
    rng = np.random.default_rng(0)
    rotation, change = np.linalg.qr(rng.normal(size=(6, 6)))[0], rng.normal(size=(6, 6))
    gram, change = rotation * [1, 1, 1, 2, 5, 5] @ rotation.T, change + change.T

    def by_numpy(matrix):
        top = np.linalg.eigh(matrix)[1][:, -2:]
        return top @ top.T

    derivative = jax.jvp(lambda g: leading_projector(g, jnp.array([0.0, 0, 0, 0, 1, 1])), (gram,), (change,))[1]
    np.testing.assert_allclose(
        derivative, (by_numpy(gram + 1e-6 * change) - by_numpy(gram - 1e-6 * change)) / 2e-6, atol=1e-7
    )


def test_unweighted_residuals_match_vip_on_beta_pic(data):
    cube, angles = (fits.getdata(data / f"adi/naco_betapic/{name}.fits") for name in ("cube", "angles"))
    frames = Frames.from_arrays(cube, angle_deg=angles, star_xy=50, pixel_scale_mas=(27.19, 27.19))
    field = Field(frames, MeasuredResponse.gaussian(130, frames.shape, 27.19))
    residual = np.asarray(_subtract_own_modes(frames.data, frames.good, np.ones(frames.shape, "f4"), 10))
    ours = np.mean([field.to_sky(image, k) for k, image in enumerate(residual)], axis=0)
    margin = 50 - len(ours) // 2
    vip = fits.getdata(data / "adi/peer_outputs/vip_pca10_tempmean.fits")[margin:-margin, margin:-margin]
    ring = np.abs(field.grid.separations_mas() / 27.19 - 24) < 16
    assert np.corrcoef(ours[ring], vip[ring])[0, 1] > 0.99


def test_the_forward_model_matches_finite_injections():
    """Faint planets, which are never fitted in the frames, so only the throughput corrects their flux."""
    clean = dh.reduce(adi_cube(np.random.default_rng(1), ANGLES), angles=ANGLES, rank=3, **GEOMETRY)
    for sep_mas, pa_deg in ((80, 200), (140, 20), (250, 100)):
        at = sep_mas * np.array([np.sin(np.radians(pa_deg)), np.cos(np.radians(pa_deg))])
        flux = float(clean.map.sigma_at(at))
        cube = adi_cube(np.random.default_rng(1), ANGLES, [(sep_mas, pa_deg, flux)])
        found = dh.reduce(cube, angles=ANGLES, rank=3, **GEOMETRY).map
        assert found.at(found.flux - clean.map.flux, at) == pytest.approx(flux, rel=0.08)
    assert np.nanmin(clean.detection.throughput) < 0.4


@pytest.mark.parametrize(("size", "star_xy", "turns"), [(65, (32, 32), 0), (64, (31.5, 30.25), 360)])
def test_two_planets_built_by_hand_come_back_where_they_were_put(size, star_xy, turns):
    planets = [(120, 60, 8.0), (220, 300, 3.0)]
    cube = adi_cube(np.random.default_rng(2), ANGLES + 170, planets, size, star_xy)
    cube[3, 20, 45], cube[7, 50, 12] = np.nan, 3000
    angles = ANGLES + 170 - turns * (ANGLES > 10)
    result = dh.reduce(cube.astype(">f4"), angles=angles, star_xy=star_xy, **GEOMETRY)
    found = sorted((c for c in result.candidates if c.false_alarm_prob < 0.01), key=lambda c: c.sep_mas)
    assert len(found) == 2
    for candidate, (sep_mas, pa_deg, flux) in zip(found, planets, strict=True):
        assert abs(candidate.sep_mas - sep_mas) < 4 * candidate.sep_mas_err < 8
        assert abs(candidate.pa_deg - pa_deg) < 4 * candidate.pa_deg_err
        assert abs(candidate.flux - flux) < 4 * candidate.flux_err < 0.4 * flux
        assert result.map.at(result.map.flux, candidate.offset_mas) == pytest.approx(candidate.flux, rel=0.01)


def test_a_reference_library_needs_no_rotation():
    cube = adi_cube(np.random.default_rng(3), np.zeros(14))
    science = adi_cube(np.random.default_rng(3), np.zeros(14), [(150, 135, 10.0)])[:2]
    result = dh.reduce(science, reference=cube[2:] * 3 + 7, angles=0, **GEOMETRY)
    best = result.candidates[0]
    assert (best.sep_mas, best.pa_deg, best.flux) == pytest.approx((150, 135, 10), abs=2)
    assert result.record.settings["rank"] >= 4


def test_frames_that_do_not_turn_or_change_are_refused():
    cube = adi_cube(np.random.default_rng(4), ANGLES)
    with pytest.raises(dh.InputError, match="turn by only"):
        dh.reduce(cube, angles=ANGLES / 200, **GEOMETRY)
    with pytest.raises(dh.InputError, match="the same"):
        AngularKlip(Frames.from_arrays(cube[[0, 0]], angle_deg=[0, 9], star_xy=32, pixel_scale_mas=(10, 10)), 40)
