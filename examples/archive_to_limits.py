"""From archive files to a planet's position and flux, and to the limits on any other planet."""

from simulated_data import write_visit

import diffhci as dh

write_visit("mast")

visit = dh.read("mast/*_calints.fits", filter="F444W")
result = dh.reduce(visit.science, reference=visit.reference, star_flux=0.36)
b = result.candidates[0]
print(f"{b.sep_mas:.0f} +/- {b.sep_mas_err:.0f} mas, PA {b.pa_deg:.1f}, {b.flux:.3g} +/- {b.flux_err:.1g} Jy")
limits = result.limits(completeness=0.95, false_alarm_prob=0.01)
limits.plot().savefig("contrast.pdf")
limits.save("contrast.ecsv", overwrite=True)
result.save("out/2023", overwrite=True)
