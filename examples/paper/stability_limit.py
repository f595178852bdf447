"""How deep KLIP could go with no noise at all, given JWST's pointing errors and wavefront drifts."""

from diffhci import experiments

tables = {}
for dither in ("9-POINT-CIRCLE", "5-POINT-DIAMOND"):
    tables[dither] = experiments.stability_limit(
        star_jy=0.36, rolls_deg=(0, 10), dither=dither, pointing_mas=10, slew_drift_nm=(4, 1), draws=50
    )
    print(dither)
    tables[dither].pprint_all()
