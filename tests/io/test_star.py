from types import SimpleNamespace

import numpy as np
import pytest
from astropy import units
from astropy.io import fits
from astropy.modeling.models import BlackBody
from astropy.table import Table

import diffhci as dh
from diffhci.scene.star import Photosphere, catalogue_bands

# Mean colours of dwarfs: Pecaut and Mamajek (2013), from Mamajek's table EEM_dwarf_UBVIJHK_colors_Teff.
# Temperature, colour against Ks, and the largest error in flux.
DWARFS = [
    (8600, {"V": 0.253, "W1": -0.045, "W2": -0.012, "W3": 0.021}, 0.10),
    (5770, {"V": 1.564, "W1": -0.061, "W2": -0.011, "W3": -0.021}, 0.05),
    (4440, {"W1": -0.092, "W2": -0.019, "W3": -0.063}, 0.12),
    (3660, {"W1": -0.130}, 0.05),
    (3060, {"W1": -0.210, "W2": -0.380}, 0.10),
]
MICRONS = np.geomspace(0.3, 30, 3000)


def test_hip_65426_has_its_published_flux():
    flux_jy = dh.Star(teff_k=8600, mags={"Ks": 6.77}).flux_jy("MASK335R", "F444W")
    print(f"HIP 65426 in F444W: {flux_jy:.4f} Jy")
    assert flux_jy == pytest.approx(0.357, rel=0.03)


@pytest.mark.parametrize(("teff_k", "colours", "limit"), DWARFS)
def test_a_temperature_gives_the_colours_of_real_dwarfs(teff_k, colours, limit):
    bands, shape = catalogue_bands(), Photosphere(teff_k)
    errors = {b: bands["Ks"].jy_per_unit(shape, 0) / bands[b].jy_per_unit(shape, m) - 1 for b, m in colours.items()}
    planck = SimpleNamespace(f_nu=lambda microns: BlackBody(teff_k * units.K)(microns * units.um).value)
    for band, error in errors.items():
        plain = bands["Ks"].jy_per_unit(planck, 0) / bands[band].jy_per_unit(planck, colours[band]) - 1
        print(f"{teff_k} K, {band} from Ks: {error:+.0%}; a blackbody gives {plain:+.0%}")
    assert all(abs(error) < (0.3 if band == "V" else limit) for band, error in errors.items())


def test_a_flat_spectrum_has_the_flux_of_its_nearest_magnitude():
    star = dh.Star(spectrum=(MICRONS, np.ones(MICRONS.size)), mags={"V": 3.0, "W2": 5.0, "Ks": 7.5})
    assert star.flux_jy("MASK335R", "F444W") == pytest.approx(1.718, rel=0.01)  # WISE's zero point for this shape
    assert star.flux_jy("MASK335R", "F200W") == pytest.approx(0.6667, rel=0.01)


def test_files_in_other_units_give_one_spectrum(tmp_path):
    f_nu = BlackBody(4000 * units.K)(MICRONS * units.um).value
    f_lambda = f_nu / MICRONS**2
    Table({"wavelength_um": MICRONS[::-1], "f_lambda": f_lambda[::-1]}).write(tmp_path / "a.csv")
    Table({"wave": 1e3 * MICRONS * units.nm, "flux": f_nu * units.mJy}).write(tmp_path / "b.ecsv")
    columns = [
        fits.Column("WAVELENGTH", "D", "ANGSTROMS", array=1e4 * MICRONS),
        fits.Column("FLUX", "D", "FLAM", array=f_lambda),
    ]
    fits.BinTableHDU.from_columns(columns).writeto(tmp_path / "c.fits")
    nodes_um = np.linspace(3.9, 4.9, 7)
    expected = BlackBody(4000 * units.K)(nodes_um * units.um).value
    for source in (*tmp_path.iterdir(), (MICRONS * units.um, f_lambda * units.W / units.m**3)):
        found = dh.Star(spectrum=source).relative_f_nu(1e-6 * nodes_um)
        np.testing.assert_allclose(found, expected / expected.mean(), rtol=1e-3)


def test_a_narrow_line_on_one_wavelength_counts_by_its_width():
    spectrum = ([3.0, 3.999, 4.0, 4.001, 5.0], [1, 1, 0, 1, 1])
    found = dh.Star(spectrum=spectrum).relative_f_nu([3.9e-6, 4e-6, 4.1e-6])
    assert found[1] / found[0] == pytest.approx(0.99, abs=1e-6)


def test_what_is_not_known_is_none():
    assert dh.Star(parallax_mas=(9.3, 0.03), mags={"Ks": 5}).relative_f_nu([4e-6]) is None
    assert dh.Star(teff_k=5000).flux_jy("MASK335R", "F444W") is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"spectrum": ([1, 4.5], [1, 1])}, "covers 1 to 4.5 microns"),
        ({"spectrum": ([3, 6], [1, 1])}, "2.02 to 2.31 are needed"),
        ({"spectrum": Table({"wavelength_um": [1, 9], "flux": [1, 1]})}, "unit of column flux is unknown"),
        ({}, "only with teff_k or a spectrum"),
        ({"teff_k": 8.6}, "from 2000 to 60000"),
        ({"mags": {"K": 5}}, "Did you mean 'Ks'"),
        ({"parallax_mas": (-1, 0.1)}, "positive"),
    ],
)
def test_faults_are_named(options, words):
    with pytest.raises(dh.InputError, match=words):
        dh.Star(**{"mags": {"Ks": 5}} | options).flux_jy("MASK335R", "F444W")
