"""What a second roll adds, with the default method."""

import diffhci as dh
from diffhci import experiments

simulation = dh.simulate(star_jy=0.36, reference_jy=1.0, rolls_deg=[0, 10])
table = experiments.one_roll_or_two(simulation.science, simulation.reference, star_jy=0.36)
table.pprint_all()
