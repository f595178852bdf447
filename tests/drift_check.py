"""A fitted drift map against the simulation's own."""

import numpy as np
from scipy import ndimage


def drift_against_truth(result, sim):
    """For the first roll: the correlation, the rms error over the stated one, and the fitted rms over the true."""
    mean_nm, sigma_nm = result.drift.mean_nm[0], result.drift.sigma_nm[0]
    true_nm, lit = sim.shots[0].drift_nm - sim.shots[-1].drift_nm, np.isfinite(mean_nm)
    true_nm = ndimage.zoom(true_nm, len(mean_nm) / len(true_nm), order=1, mode="nearest", grid_mode=True)[lit]
    plane = np.c_[np.ones(lit.sum()), *np.nonzero(lit)]
    true_nm = true_nm - plane @ np.linalg.lstsq(plane, true_nm)[0]
    error = np.sqrt(np.mean(((mean_nm[lit] - true_nm) / sigma_nm[lit]) ** 2))
    return np.corrcoef(mean_nm[lit], true_nm)[0, 1], error, result.drift.rms_nm[0] / true_nm.std()
