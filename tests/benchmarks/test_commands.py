"""Time and peak memory of each command in its own process, and the demo over five seeds."""

import os
import re
import subprocess
import sys
import time

import pytest

import diffhci as dh
from tests.demo_check import check_demo
from tests.jwst_injection import calints

# A child's ru_maxrss starts at its parent's size, so the command reports its own peak.
MAIN = "import sys; from diffhci.cli.main import main; assert not main(); print(open('/proc/self/status').read())"


def measure(label, cache, *arguments, most_gb=4):
    start = time.perf_counter()
    command = [sys.executable, "-c", MAIN, *map(str, arguments), "--overwrite"]
    status = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": str(cache)}, text=True)
    peak_gb = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1e6
    print(f"\n{label}: {time.perf_counter() - start:.0f} s, {peak_gb:.2f} GB")
    assert peak_gb < most_gb
    return peak_gb


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return tmp_path_factory.mktemp("demos")


@pytest.mark.parametrize("seed", range(5))
def test_demo(demos, seed):
    """The first seed starts with an empty compilation cache."""
    measure(f"demo, seed {seed}", demos / "cache", "demo", "--seed", seed, "--out", demos / f"{seed}")
    check_demo(demos / f"{seed}")


def test_search_and_fit_on_the_demos_maps(demos, tmp_path):
    maps = sorted(demos.glob("0/epoch-*/likelihood.fits"))
    system = ["--mass-msun", 0.9, 0.04, "--parallax-mas", 180, 0.1, "--sma-au", 3, 30]
    for command in ("search", "fit"):
        for state in ("cold", "warm"):
            measure(f"{command}, {state}", tmp_path / command, command, *maps, *system, "--out", tmp_path / "out")


def test_memory_grows_no_faster_than_the_library(tmp_path):
    sim = dh.simulate(star_jy=0.36, reference_jy=1.0, references=10, dither="5-POINT-BOX")
    files = sim.save(tmp_path / "mast", integrations=5)
    peaks_gb = []
    for count in (10, 25, 50):
        arguments = "reduce", *files[:2], "--reference", *files[2 : 2 + count], "--out", tmp_path / "out"
        peaks_gb.append(measure(f"{count} references", tmp_path / "cache", *arguments))
    assert peaks_gb[2] < 2 * peaks_gb[1] < 5 * peaks_gb[0]


def test_reduce(data, tmp_path):
    naco = data / "adi/naco_betapic"
    adi = ["--angles", naco / "angles.fits", "--psf", naco / "psf_normalised.fits", "--pixel-scale-mas", 27.19]
    jobs = {"G 7-34": [calints(data, 5), "--reference", calints(data, 3)], "beta Pic": [naco / "cube.fits", *adi]}
    for name, arguments in jobs.items():
        for state in ("cold", "warm"):
            measure(f"{name}, {state}", tmp_path / name, "reduce", *arguments, "--out", tmp_path / "out")
