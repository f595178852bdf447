"""A telescope of one's own, with a vortex coronagraph, calibrated by gradient descent."""

from pathlib import Path

import equinox as eqx
import numpy as np
import optax

import diffhci as dh
from diffhci.optics.instrument import Instrument
from diffhci.optics.zernike import zernike_sum
from diffhci.scene.psf_model import OPD_UNIT_M, POINTING_UNIT_MAS

path = str(Path(__file__).with_suffix(".toml"))
telescope = Instrument.load(path)
optics = telescope.coronagraph("H", (41, 41))

# On the vortex's axis an aberration and its negative look the same. Known offsets of the star tell them apart.
offsets_mas = 50.0 * np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])
star_xy = 20 + offsets_mas / telescope.pixel_scale_mas
nominal = dh.PSFModel.nominal(optics, star_xy, star_counts=1e7).replace(pointing=offsets_mas / POINTING_UNIT_MAS)

# Stand-ins for real frames: focus, astigmatism, coma, trefoil and spherical aberration, with photon noise.
x = np.asarray(optics.axis_m) / 3.0
true_nm = zernike_sum([0, 0, 0, 20, -15, 10, 12, 0, -8, 0, 10], x, x[:, None])
light = np.maximum(nominal.replace(opd_before=1e-9 * true_nm / OPD_UNIT_M)(), 0) + 4.0
frames = dh.Frames.from_arrays(
    np.random.default_rng(0).poisson(light) - 4.0,
    sigma=np.sqrt(light),
    angle_deg=0.0,
    star_xy=star_xy,
    pixel_scale_mas=telescope.pixel_scale_mas,
    band="H",
    instrument=path,
)

params, frozen = nominal.partition("opd_before")
optimiser = optax.adam(optax.cosine_decay_schedule(5e-2, 400))  # every leaf is scaled to order one
state = optimiser.init(params)


def loss(params, frames):
    psf = eqx.combine(params, frozen)
    return optax.l2_loss(frames.whiten(psf() - frames.data)).sum() - psf.log_prior()


@eqx.filter_jit
def step(params, state, frames):
    updates, state = optimiser.update(eqx.filter_grad(loss)(params, frames), state, params)
    return eqx.apply_updates(params, updates), state


for _ in range(400):
    params, state = step(params, state, frames)
fitted_nm, lit = 1e9 * OPD_UNIT_M * np.asarray(params.opd_before), np.hypot(x, x[:, None]) < 0.97
print(f"An aberration of {true_nm[lit].std():.1f} nm rms is recovered to {(fitted_nm - true_nm)[lit].std():.1f} nm.")
