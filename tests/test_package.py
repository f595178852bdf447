import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import diffhci
from tests.demo_check import check_demo


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.longest
def test_the_demo_finds_its_planet_from_a_built_wheel(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path), cwd=Path(__file__).parents[1])
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert python("-c", "import diffhci; print(diffhci.__file__)", **elsewhere).startswith(str(tmp_path))
    python("-m", "diffhci", "demo", **elsewhere)
    assert check_demo(tmp_path / "diffhci-demo")["lowest single-visit false alarm"] > 0.01
    assert (tmp_path / "diffhci-demo/report.html").read_text().count("<img") == 6 + 3 * 7


def test_importing_everything_changes_no_jax_setting():
    script = (
        "import jax, diffhci; before = dict(jax.config.values)\n"
        "for name in diffhci.__all__: getattr(diffhci, name)\n"
        "print([key for key, value in before.items() if jax.config.values[key] != value])"
    )
    assert python("-c", script).strip() == "[]"


def test_every_command_is_a_public_function():
    assert all(callable(getattr(diffhci, name)) for name in ("demo", "run", "calibrate", "reduce", "search", "fit"))
