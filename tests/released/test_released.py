"""What users stored with a release opens whole. write.py made the archives, each with the release of its format."""

import dataclasses
import json
import tarfile
from pathlib import Path

import pytest
from astropy.io import fits

import diffhci as dh
from diffhci.io.store import stored_names
from diffhci.io.store.objects import read_objects, write_objects
from diffhci.io.store.stored_names import OBJECTS, RESULTS, Stored, python_name
from tests.released.contents import EXPECTED, contents

ARCHIVES = sorted(Path(__file__).parent.glob("format-*.tar.xz"))

UNRELEASED = {"ExtendedLight", "FittedSources"}
"""The stored names that no release has written yet. The next archive must hold them."""


def expected_of(archive):
    with tarfile.open(archive) as file:
        return json.load(file.extractfile(EXPECTED))


HELD = {(archive.name, name): held for archive in ARCHIVES for name, held in expected_of(archive).items()}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for archive in ARCHIVES:
        with tarfile.open(archive) as file:
            file.extractall(folder / archive.name, filter="data")
    return folder


def assert_holds(found, expected, where):
    """``found`` may have more keys than a release had, such as a table's new columns."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), where
        for key, item in expected.items():
            assert_holds(found[key], item, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for own, item in zip(found, expected, strict=True):
            assert_holds(own, item, where)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=0, nan_ok=True), where
    else:
        assert found == expected, where


def stored_structures(folder):
    """The JSON of each file of objects."""
    for path in (path for path in folder.rglob("*") if path.suffix in (".fits", ".diffhci")):
        with fits.open(path) as hdus:
            if "CONTENT" in hdus:
                yield path, json.loads(hdus["CONTENT"].data.tobytes())


def objects_in(node):
    if isinstance(node, dict) and "name" in node and node.keys() <= {"name", "fields"}:
        yield node["name"], tuple(node.get("fields", ()))
    for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from objects_in(item)


@pytest.mark.parametrize(("archive", "name"), HELD)
def test_a_result_holds_what_it_did_and_can_be_drawn_and_saved_again(unpacked, tmp_path, float64, archive, name):
    loaded = dh.load(unpacked / archive / name)
    assert_holds(contents(loaded), HELD[archive, name], name)
    assert repr(loaded).startswith(f"<{HELD[archive, name].get('kind', HELD[archive, name]['class'])}:")
    assert type(loaded) is getattr(dh, HELD[archive, name]["class"])
    assert loaded.plot().axes
    loaded.save(tmp_path / name)
    assert_holds(contents(dh.load(tmp_path / name)), HELD[archive, name], name)


def test_a_reduction_that_was_saved_without_its_arguments_says_so(unpacked):
    with pytest.raises(dh.InputError, match="saved without the arguments"):
        dh.load(unpacked / ARCHIVES[0].name / "sequence").limits(completeness=0.9)


def test_the_archives_have_every_stored_name_and_every_field_survives(unpacked, tmp_path):
    seen = {json.loads(path.read_text())["result"] for path in unpacked.rglob("summary.json")}
    seen |= {held["class"] for held in HELD.values()}
    for path, structure in stored_structures(unpacked):
        write_objects(read_objects(path), tmp_path / "again.fits")
        ((again, rewritten),) = stored_structures(tmp_path)
        again.unlink()
        for (name, fields), (name_now, fields_now) in zip(objects_in(structure), objects_in(rewritten), strict=True):
            assert name == name_now and set(fields) <= set(fields_now), path
            seen.add(name)
    assert seen == (OBJECTS.keys() | RESULTS.keys()) - UNRELEASED


@pytest.mark.parametrize("name", OBJECTS | RESULTS)
def test_the_table_of_stored_names_matches_the_code(name):
    stored = (OBJECTS | RESULTS)[name]
    own = stored.resolve()
    assert python_name(own) == f"diffhci.{stored.path}"
    if name in OBJECTS and isinstance(own, type):
        fields = getattr(own, "_fields", None) or [field.name for field in dataclasses.fields(own) if field.init]
        assert sorted(stored.attributes().values()) == sorted(fields)


def test_a_renamed_class_with_a_renamed_attribute_reads_and_writes_the_same_file(unpacked, tmp_path, monkeypatch):
    renamed = dataclasses.make_dataclass("Ephemeris", ["date_mjd", "offsets_mas"], module=stored_names.__name__)
    released = dh.load(path := unpacked / ARCHIVES[0].name / "prediction.fits")
    with monkeypatch.context() as patch:
        patch.setattr(stored_names, "Ephemeris", renamed, raising=False)
        patch.setitem(
            OBJECTS, "Prediction", Stored("io.store.stored_names:Ephemeris", "epoch_mjd=date_mjd offsets_mas")
        )
        patch.setitem(stored_names._OBJECT_NAMES, python_name(renamed), "Prediction")
        assert dh.load(path).date_mjd == 62000
        write_objects(dh.load(path), tmp_path / "again.fits")
    assert contents(dh.load(tmp_path / "again.fits")) == contents(released)
