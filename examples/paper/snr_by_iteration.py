"""Injected planets gain S/N as the fit removes speckles, until it absorbs them as fast."""

import diffhci as dh
from diffhci import experiments

simulation = dh.simulate(star_jy=0.36, reference_jy=1.0, rolls_deg=[0])
table = experiments.snr_by_iteration(simulation.science, simulation.reference)
table.pprint_all()
print("The best step is", table.meta["best_step"])
