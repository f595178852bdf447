"""Maps, a non-detection and astrometry in a NumPyro model of one's own."""

import numpyro
import numpyro.distributions as dist
from simulated_data import write_epochs

import diffhci as dh

write_epochs((2023, 2026, 2031), year_missed=2028)

terms = [dh.read_map(f"out/{year}/likelihood.fits") for year in (2023, 2026, 2031)]
terms += [dh.read_limits("2028.ecsv"), dh.read_astrometry("literature.csv")]


def model():
    orbit = dh.sample_orbit(
        "b",
        sma_au=dist.LogUniform(20, 300),
        ecc=dist.Beta(0.867, 3.03),
        mtot_msun=dist.Normal(1.96, 0.04),
        parallax_mas=dist.Normal(9.30, 0.03),
    )
    flux = {band: numpyro.sample(f"flux_{band}", dist.LogUniform(1e-6, 1e-3)) for band in ("F444W",)}
    for term in terms:
        numpyro.factor(term.name, term.log_likelihood([dh.Planet(orbit, flux)]))


posterior = dh.sample(model, init_from=terms, seed=0)  # or hand the model to numpyro.infer.NUTS
print(posterior.summary)
posterior.predict(epoch_mjd=64000).plot().savefig("prediction.pdf")
posterior.save("posterior.nc", overwrite=True)
