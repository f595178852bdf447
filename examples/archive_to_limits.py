"""From archive files to a planet's position and flux, and to the limits on any other planet."""

from simulated_data import write_visit

import diffhci as dh

write_visit("mast")

visit = dh.read("mast/*_calints.fits", filter="F444W")
star = dh.Star(teff_k=8600, mags={"Ks": 6.77})
result = dh.reduce(visit.science, reference=visit.reference, star=star)
b = result.measure(result.candidates[0])
print(b)
b.astrometry.save("b.ecsv", overwrite=True)
limits = result.limits(completeness=0.95, false_alarm_prob=0.01)
limits.plot().savefig("contrast.pdf")
limits.save("contrast.ecsv", overwrite=True)
result.save("out/2023", overwrite=True)
