"""The contrast that a proposed observation would reach, with and without a dithered reference."""

import numpy as np

import diffhci as dh

plain = dh.simulate(star_jy=0.36, filter="F444W", exposure_s=1800, rolls_deg=(0, 10), reference_jy=1.0)
dithered = dh.simulate(plain.observation, dither="9-POINT-CIRCLE", reference_exposure_s=200)

contrasts = {}
for name, simulation in {"one pointing": plain, "nine dithers": dithered}.items():
    curve = simulation.contrast_curve()
    contrasts[name] = np.interp([500, 1000, 1500], curve["sep_mas"], curve["contrast"])
    print(f"{name}, at 0.5, 1 and 1.5 arcsec:", *(f"{contrast:.1e}" for contrast in contrasts[name]))

dithered.save("simulated", overwrite=True)  # files for `diffhci reduce`
