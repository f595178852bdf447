"""The depth that photon and detector noise allow."""

import diffhci as dh
from diffhci import experiments

simulation = dh.simulate(star_jy=0.36, reference_jy=1.0, rolls_deg=[0, 10])
table = experiments.noise_floor(simulation.science, star_jy=0.36)
table.pprint_all()
