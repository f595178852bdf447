"""What is lost to a reference that is four months old, with KLIP and with the default method."""

from diffhci import experiments

tables = {}
for method in ("klip", None):
    table = experiments.reference_age(star_jy=0.36, reference_jy=1.0, ages_days=(0, 120), method=method)
    tables[table.meta["method"]] = table
    print(table.meta["method"])
    table.pprint_all()
