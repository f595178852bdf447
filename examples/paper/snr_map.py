"""The paper's map of S/N, for a planet injected before the subtraction."""

import numpy as np
from matplotlib.figure import Figure

import diffhci as dh
from diffhci import experiments
from diffhci.report.sky_image import SNR_STYLE, show_sky

simulation = dh.simulate(star_jy=0.36, reference_jy=1.0, rolls_deg=[110])
science = dh.inject(simulation.science, dh.FixedSource((420.0, -700.0), 3e-5))
result = experiments.snr_map(experiments.paper_residual(science, simulation.reference))
print(f"S/N {np.nanmax(result.snr):.1f} at {result.peak_mas.round()} mas east and north")

figure = Figure(layout="constrained")
figure.colorbar(show_sky(figure.subplots(), result.snr, result.grid, **SNR_STYLE), label="S/N")
figure.savefig("snr_map.png")
