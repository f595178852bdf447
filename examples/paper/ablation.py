"""What each group of parameters, and the calibration on a reference, is worth to published FLIP."""

import diffhci as dh
from diffhci import experiments

simulation = dh.simulate(star_jy=0.36, reference_jy=1.0, rolls_deg=[0])
table = experiments.ablation(simulation.science, simulation.reference, star_jy=0.36)
table.pprint_all()
