"""How much published FLIP's depth depends on its learning rates."""

import diffhci as dh
from diffhci import experiments

simulation = dh.simulate(star_jy=0.36, reference_jy=1.0, rolls_deg=[0])
table = experiments.learning_rates(simulation.science, simulation.reference)
table.pprint_all()
