"""``SYSTEM.toml`` as people type it."""

import pytest

import diffhci as dh
from diffhci.core.models import read_model
from diffhci.io.system import checked_epoch
from diffhci.pipeline.fit import read_terms
from diffhci.pipeline.orbit.keywords import TableKeywords
from diffhci.pipeline.result import Record
from diffhci.pipeline.system_epochs import read_epochs

CLEAN = """
[star]
name = "51"
parallax_mas = [9.3, 0.03]
mass_msun = 2
mags = { Ks = 6.77 }
teff_k = 8600

[[epoch]]
limits = "data/roll.csv"
threshold_sigma = 5
completeness = 0.5
mjd = 60000
filter = "444"

[[epoch]]
science = ["data/roll.csv"]
method = "klip"
nulls = 1

[planet.b]
ecc = 0.1

[fit]
draws = 400
"""
SAME = {
    "a TOML date": ("60000", "2023-02-25"),
    "a time with its zone": ("60000", "2023-02-25T02:00:00+02:00"),
    "a date in quotes": ("60000", '"2023-02-25"'),
    "Windows' line ends": ("\n", "\r\n"),
    "a BOM": ("\n[star]", "\ufeff[star]"),
    "backslashes": ('"data/roll.csv"', r"'data\roll.csv'"),
    "the home folder": ('"data/', '"~/data/'),
    "a pair in quotes": ("[9.3, 0.03]", '["9.3", "3e-2"]'),
    **{f"{n} in quotes": (f"= {n}", f'= "{n}"') for n in ("6.77", "8600", "0.5", "60000", "0.1", "400")},
}
FAULTS = {
    ("[star]", "[STAR]"): "Did you mean 'star'",
    ("teff_k", "TEFF_K"): "Did you mean 'teff_k'",
    ("mjd =", "epoch_mjd ="): "epoch 1 .* Did you mean 'mjd'",
    ("filter", "band"): "Did you mean 'filter'",
    ("ecc", "Ecc"): r"\[planet.b\] .* Did you mean 'ecc'",
    ("[planet.b]\necc", "[instrument.GPI]\njitter"): r"\[instrument.GPI\] .* Did you mean 'jitter_m",
    ("[planet.b]\necc", "[evolution]\nscatter"): "Did you mean 'scatter_mag'",
    ('"klip"', '["paco", "KLIP"]'): "Epoch 2 .* Did you mean 'klip'",
    ("draws = 400", 'flux_model = "Reflected"'): "Did you mean 'reflected'",
    ('method = "klip"', 'instrument = "camera.toml"'): "Epoch 2 .* Did you mean 'pupil'",
    ("60000", "2460000.5"): "Julian date",
    ("60000", '"01/02/2024"'): "year-month-day",
    ("= 0.5", '= "0,5"'): "must be a number, but is '0,5'",
    ("= 5", "= true"): "must be a number",
    ("nulls = 1", 'pixels = "false"'): "true or false",
    ("data/roll", r"data\roll"): "control character.* single quotes",
    ("data/roll", r"data\sky"): "not valid TOML.* single quotes",
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/roll.csv").write_text("sep_mas,contrast\n100,1e-3\n500,1e-4")
    (tmp_path / "camera.toml").write_text("[Pupil]")

    def read(text):
        (tmp_path / "SYSTEM.toml").write_bytes(text.encode())
        return read_epochs(tmp_path / "SYSTEM.toml")

    return read


@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_same_system(read, tmp_path, form):
    assert SAME[form][0] in CLEAN
    system, (limits, frames) = read(CLEAN.replace(*SAME[form]))
    curve, star = limits.read_limits(), system.star
    assert (curve.epoch_mjd, curve.band, curve.completeness) == (60000, "444", 0.5)
    assert (star.name, star.parallax_mas, star.teff_k, star.mags) == ("51", [9.3, 0.03], 8600, {"Ks": 6.77})
    assert (system.options["priors"], system.options["draws"]) == ({"b": {"ecc": 0.1}}, 400)
    assert frames.options == {"science": [tmp_path / "data/roll.csv"], "method": "klip", "nulls": 1}


@pytest.mark.parametrize("hdu", ["SCI", 1])
def test_an_extension_has_a_name_or_a_number(tmp_path, hdu):
    (tmp_path / "a.fits").touch()
    table = {"science": "a.fits", "hdu": hdu, "angle_keyword": "PARANG"}
    assert checked_epoch(table, tmp_path / "SYSTEM.toml", 1, table) == table | {"science": [tmp_path / "a.fits"]}


@pytest.mark.parametrize(("change", "words"), FAULTS.items())
def test_a_fault_is_named_on_reading(read, change, words):
    with pytest.raises(dh.InputError, match=words):
        read(CLEAN.replace(*change))


def test_models_that_extend_each_other_are_refused(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / f"{name}.toml").write_text(f'extends = "{other}.toml"')
    with pytest.raises(dh.InputError, match="extends itself"):
        read_model(tmp_path / "a.toml")


def test_each_table_may_be_given_its_columns_and_units(read, tmp_path):
    for name, text in {
        "v.txt": "night Vr s\n5645.9 12.3 0.3",
        "w.txt": "2455700.1 -8.1 1.4",
        "c.txt": "0.2 5\n0.5 10",
        "s.txt": "1000 2\n2000 1",
        "g.txt": "m t J\n1 0.01 18.5\n1 1 22\n5 0.01 14\n5 1 17",
    }.items():
        (tmp_path / name).write_text(text)
    text = """
        [[rv]]
        file = "v.txt"
        columns = { epoch = "night", rv = "Vr", rv_err = 3 }
        units = { epoch = "JD - 2450000", rv = "m/s" }
        [[rv]]
        file = "w.txt"
        [star]
        parallax_mas = 9.3
        mass_msun = 2
        [star.spectrum]
        file = "s.txt"
        columns = { wavelength = 1, flux = 2 }
        units = { wavelength = "nm", flux = "Jy" }
        [[epoch]]
        limits = "c.txt"
        threshold_sigma = 5
        completeness = 0.5
        columns = { sep = 1, contrast = 2 }
        units = { sep = "arcsec", contrast = "mag" }
        [evolution]
        grid = { file = "g.txt", columns = { mass = "m", age = "t" }, units = { mass = "Mjup", age = "Gyr" } }
    """
    system, (epoch,) = read(text)
    (term,) = read_terms(Record("run", 0), TableKeywords(**system.measured))
    assert [*term.epoch_mjd, *term.values_ms] == pytest.approx([55645.4, 55699.6, 12.3, -8.1], rel=1e-9)
    assert system.star.spectrum[0] == pytest.approx([1, 2])
    assert [*(curve := epoch.read_limits()).sep_mas, *curve.flux_limit] == pytest.approx([200, 500, 1e-2, 1e-4])
    assert system.options["evolution"]["grid"].isochrone("J", 10).magnitudes == pytest.approx([18.5, 14])
    for wrong, words in {"unit = {}": "Did you mean 'units'", 'units = "m/s"': "must go by quantity"}.items():
        with pytest.raises(dh.InputError, match=words):
            read(text.replace('file = "w.txt"', f'file = "w.txt"\n{wrong}'))
