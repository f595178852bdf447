"""Stand-ins for the files that the other examples read, so that they need no download."""

from pathlib import Path

import numpy as np

import diffhci as dh
from diffhci.io.jwst import write_calints

PLANET = dh.Planet(dh.Orbit(110.0, 0.2, 120.0, 40.0, 150.0, 0.4, 1.96, 9.30), flux=4e-5)


def write_visit(folder: str, epoch_mjd: float = 60000.0, planets=(PLANET,)) -> None:
    """A reference and a science exposure of NIRCam's MASK335R in F444W."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    if any(Path(folder).iterdir()):
        return
    telescope = dh.SimulatedTelescope(np.random.default_rng(int(epoch_mjd)))
    reference = telescope.observe(1.0, epoch_mjd=epoch_mjd, angle_deg=0.0)
    write_calints(reference, f"{folder}/reference_calints.fits", target="REFERENCE", is_reference=True)
    telescope.drift(3.0)
    science = telescope.observe(0.36, epoch_mjd=epoch_mjd, angle_deg=110.0, planets=planets)
    write_calints(science, f"{folder}/science_calints.fits", target="SCIENCE", is_reference=False)


def write_epochs(years: tuple[int, ...], year_missed: int) -> None:
    """A quick reduction in ``out/YEAR`` for each year, the curve of a visit that saw nothing, and older positions."""
    dates = np.array([57790.0, 58250.0])
    offsets_mas = PLANET.offset_mas(dates) + np.random.default_rng(0).normal(0, 3, (2, 2))
    rows = [f"{mjd},1,{east:.1f},3,{north:.1f},3" for mjd, (east, north) in zip(dates, offsets_mas, strict=True)]
    Path("literature.csv").write_text("\n".join(["epoch,object,raoff,raoff_err,decoff,decoff_err", *rows]))
    for year in (*years, year_missed):
        write_visit(f"mast/{year}", 58849 + 365.25 * (year - 2020), [PLANET] if year in years else [])
        visit = dh.read(f"mast/{year}/*_calints.fits")
        if year in years:
            dh.reduce(visit.science, reference=visit.reference, method="klip", out=f"out/{year}", overwrite=True)
        else:
            shallow = visit.science.replace(data=visit.science.data + np.random.default_rng(0).normal(0, 8, (81, 81)))
            result = dh.reduce(shallow, reference=visit.reference, method="klip")
            result.limits().save(f"{year}.ecsv", overwrite=True)
