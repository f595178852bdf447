import jax.numpy as jnp
import numpy as np
import pytest

from diffhci.core.errors import InputError
from diffhci.optics.instrument import Instrument
from diffhci.optics.response import MeasuredResponse, OpticalResponse
from tests.optics.oracle import optics_array
from tests.synthetic import gaussian

NIRCAM = Instrument.load("MASK335R")


def test_drawn_pupil_and_stop_match_stsci_arrays(data):
    pupil = optics_array(data, "jwst_pupil_RevW_npix1024", entrance=True)
    stop = optics_array(data, "nircam_lw_mask335r_lyot_aligned")
    for drawn, given in ((NIRCAM.pupil(1024), pupil), (NIRCAM.lyot_stop(1024), stop)):
        assert np.abs(drawn - given).sum() < 0.01 * given.sum()


def test_drawn_aberrations_match_stsci_arrays(data):
    lit = optics_array(data, "jwst_pupil_RevW_npix1024", entrance=True) > 0.99
    telescope = optics_array(data, "ote_opd_2022-07-30_digitised", entrance=True)
    assert np.corrcoef(NIRCAM.telescope_opd_m(1024)[lit], telescope[lit])[0, 1] > 0.85
    stop = optics_array(data, "nircam_lw_mask335r_lyot_aligned") > 0
    assert np.abs(NIRCAM.static_opd_m(1024) - optics_array(data, "nircam_lw_mask335r_si_opd"))[stop].max() < 1e-9


@pytest.mark.parametrize(
    ("mask", "band", "half_mas"), [("MASK210R", "F210M", 400), ("MASK335R", "F444W", 640), ("MASK430R", "F356W", 810)]
)
def test_each_mask_halves_a_planet_at_its_published_radius(mask, band, half_mas):
    optics = Instrument.load(mask).coronagraph(band, (81, 81))
    centre, scale = jnp.full(2, 40.0), jnp.array(optics.detector.pixel_scale_mas)

    def centred(x_mas):
        offset = jnp.array([x_mas, 0.0])
        return optics.image(optics.lyot_field(offset), centre - offset / scale)

    clear = centred(optics.mask.radius_mas)
    assert centred(half_mas).max() / clear.max() == pytest.approx(0.5, abs=0.03)
    assert float(optics.throughput) == pytest.approx(0.188, rel=0.02)
    assert 0.85 < clear.sum() / optics.throughput < 1


@pytest.mark.parametrize("xy", [(45, 42), (33, 52), (70, 18)])
def test_the_template_bank_reproduces_exact_propagation(xy):
    response = OpticalResponse(NIRCAM.coronagraph("F444W", (81, 81)), 1.0)
    star_xy, bank = np.array([40.3, 39.8]), response.bank()
    weights = bank.weights(*(np.array(xy) - star_xy)[:, None])[:, 0, 0]
    stamp = np.tensordot(weights, bank.kernels, axes=1)[30:51, 30:51]
    exact = np.pad(response.image(jnp.array(xy, float), star_xy), 10)[xy[1] : xy[1] + 21, xy[0] : xy[0] + 21]
    assert np.abs(stamp - exact).max() < 0.02 * exact.max()


def test_a_measured_psf_is_placed_by_its_core_and_keeps_its_parity():
    def lopsided(shape, x, y):
        return gaussian(shape, x, y) + 0.2 * gaussian(shape, x + 9, y + 4)

    response = MeasuredResponse.from_psf(lopsided((30, 34), 13.4, 12.7), (50, 60), 10.0)
    np.testing.assert_allclose(response.image(jnp.array([30.6, 20.1]), None), lopsided((50, 60), 30.6, 20.1), atol=4e-3)
    assert response.fwhm_mas == pytest.approx(40, rel=0.01)


def test_an_edited_copy_builds_on_the_packaged_files(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('extends = "instruments/nircam_mask335r.toml"\n[lyot_stop]\nshift = [0.05, 0.0]\nrotation_deg = 0')
    stop = Instrument.load(str(path)).lyot_stop(200)
    assert np.average(np.arange(200), weights=stop.sum(axis=0)) == pytest.approx(99.5 + 10, abs=0.01)
    with pytest.raises(InputError, match="Did you mean 'F444W'"):
        Instrument.load(str(path)).filter_curve("F445W")
