"""How deep ``flip`` sees in the frames of programme 1184, against KLIP and the noise floor."""

import functools
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import diffhci as dh
from tests import depth
from tests.depth import G_7_34, SEPS_MAS, SETS

BANDS = ["F444W", "F356W"]
REQUIRED_GAIN = {"A-one": 2.5, "A-library": 1.6}
FIGURE = Path(__file__).parents[2] / "docs/depth.svg"


@functools.cache
def reduced(data, number, references, band, method="flip"):
    result = dh.reduce(depth.frame(data, number, band), reference=depth.stack(data, references, band), method=method)
    assert result.candidates[0].false_alarm_prob > 0.001 or method != "flip"
    return depth.map_depth(result.map), result.record.diagnostics


def pooled(diagnostics, name):
    return np.sqrt(np.mean([entry[name] ** 2 for entry in diagnostics]))


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("name", SETS)
def test_gain(data, name, band):
    ours, diagnostics = zip(*(reduced(data, *case, band) for case in SETS[name]), strict=True)
    plain, tuned = (
        np.array([klip(data, *case, band) for case in SETS[name]]) / ours
        for klip in (depth.klip_depth, depth.tuned_klip_depth)
    )
    floors = [depth.noise_floor(data, number, band) for number, _ in SETS[name]]
    gain, held_out = stats.gmean(plain, None), pooled(diagnostics, "snr_scatter_held_out")
    over_tuned, at_floor = stats.gmean(tuned, None), stats.gmean(tuned * ours / floors, None)
    print(
        f"\n{name}, {band}: gain {gain:.2f} ({plain.min():.1f} to {plain.max():.1f}); over tuned KLIP "
        f"{over_tuned:.2f}, and at the noise floor {at_floor:.2f}; S/N scatter "
        f"{pooled(diagnostics, 'snr_scatter_before_rescaling'):.2f} before rescaling, {held_out:.2f} held out"
    )
    assert gain > REQUIRED_GAIN.get(name, 1)
    assert 0.85 < held_out < 1.15


@pytest.mark.parametrize("band", BANDS)
def test_g_7_34_against_the_noise_floor(data, band):
    ratios = [reduced(data, k, (1, 2, 3, 4), band)[0] / depth.noise_floor(data, k, band) for k in G_7_34]
    print(f"\n{band}: {stats.gmean(ratios, None):.2f} times the floor; by ring {stats.gmean(ratios).round(2)}")
    assert stats.gmean(ratios, None) < 1.5


def test_draw_the_figure(data):
    """Both rolls of G 7-34, averaged, with one reference. Writes the figure in docs/."""
    figure = Figure((8, 3.6), layout="constrained")
    for band, axes in zip(BANDS, figure.subplots(1, 2, sharey=True), strict=True):
        curves = {
            "KLIP": [depth.klip_depth(data, k, (3,), band) for k in G_7_34],
            "flip-paper": [reduced(data, k, (3,), band, "flip-paper")[0] for k in G_7_34],
            "flip": [reduced(data, k, (3,), band)[0] for k in G_7_34],
            "flip, library": [reduced(data, k, (1, 2, 3, 4), band)[0] for k in G_7_34],
            "Noise floor": [depth.noise_floor(data, k, band) for k in G_7_34],
        }
        curves = {label: 1e6 * stats.gmean(rolls) for label, rolls in curves.items()}
        for (label, curve), style in zip(curves.items(), ["C3s-", "C1^-", "C0o-", "C0o--", "k:"], strict=True):
            print(band, label, curve.round(2))
            axes.semilogy(SEPS_MAS / 1e3, curve, style, label=label, markersize=4)
        axes.set(title=band, xlabel="Separation (arcsec)")
        assert stats.gmean(curves["flip"]) < min(stats.gmean(curves[other]) for other in ("KLIP", "flip-paper"))
    figure.axes[0].set_ylabel("Depth (µJy)")
    figure.axes[1].legend(frameon=False)
    figure.savefig(FIGURE, metadata={"Date": None, "Creator": None})
