"""References for posteriors, with NumPy and SciPy alone."""

import numpy as np
from scipy import ndimage, special

QUANTILES = [0.05, 0.16, 0.5, 0.84, 0.95]


def random_elements(rng, count, sma_au=(6, 14), most_ecc=1.0):
    """From the default prior, for one solar mass at 30 mas, in the order of ``Orbit``."""
    shape = np.exp(rng.uniform(*np.log(sma_au), count)), rng.uniform(0, most_ecc, count)
    angles = np.degrees(np.arccos(rng.uniform(-1, 1, count))), *rng.uniform(0, 360, (2, count))
    return *shape, *angles, rng.uniform(0, 1, count), np.ones(count), np.full(count, 30.0)


def offsets(elements, mjd):
    """(east, north) in mas of many orbits, by Newton's method."""
    sma, ecc, inc, aop, pan, tau, mass, parallax = elements
    mean = 2 * np.pi * (((mjd - 58849) / (365.2568983840419 * np.sqrt(sma**3 / mass)) - tau) % 1)
    anomaly = np.pi + 0 * mean
    for _ in range(7):
        anomaly = anomaly - (anomaly - ecc * np.sin(anomaly) - mean) / (1 - ecc * np.cos(anomaly))
    in_plane = (np.cos(anomaly) - ecc + 1j * np.sqrt(1 - ecc**2) * np.sin(anomaly)) * np.exp(1j * np.radians(aop))
    on_sky = (in_plane.real + 1j * in_plane.imag * np.cos(np.radians(inc))) * np.exp(1j * np.radians(pan))
    return np.stack([on_sky.imag, on_sky.real], axis=-1) * np.expand_dims(sma * parallax, -1)


def log_ratios(maps, tracks_mas, most_flux):
    """Of each track against no planet, with a uniform flux integrated out. The maps have errors of one, and no mask."""
    total = 0
    for likelihood, offsets_mas in zip(maps, tracks_mas, strict=True):
        east, north = offsets_mas.T / likelihood.grid.pixel_scale_mas
        half = len(likelihood.flux) // 2
        total += ndimage.map_coordinates(likelihood.flux, [half + north, half - east], mode="nearest")
    root = np.sqrt(len(maps))
    share = special.ndtr(most_flux * root - total / root) - special.ndtr(-total / root)
    return (total / root) ** 2 / 2 + np.log(np.sqrt(2 * np.pi) * share / (root * most_flux) + 1e-300)


def assert_same_distribution(draws, reference, tolerance, weights=None):
    """The share of the draws below each of the reference's quantiles."""
    cuts = np.quantile(reference, QUANTILES, weights=weights, method="inverted_cdf")
    np.testing.assert_allclose(np.mean(np.ravel(draws)[:, None] < cuts, axis=0), QUANTILES, atol=tolerance)


def without_velocity(data, folder):
    """beta Pic b's table less its one velocity, as the reference posterior has it."""
    lines = (data / "orbits/tables/betapicb.csv").read_text().splitlines()
    (folder / "positions.csv").write_text("\n".join(lines[:-1]))
    return {"astrometry": folder / "positions.csv", "mass_msun": (1.75, 0.05), "parallax_mas": (51.44, 0.12)}


def orvara_files(data, star):
    ends = {"astrometry": "astrometry.txt", "rv": "rv.txt", "hipparcos": "hipparcos_iad.txt"}
    files = {
        key: data / f"orbits/tables/{star}_{end}" for key, end in (ends | {"gaia_scans": "gaia_scans.csv"}).items()
    }
    return files | {"hgca": data / "orbits/tables/hgca_edr3_subset.csv"}
