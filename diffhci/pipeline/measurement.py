"""The result of measuring one source."""

import dataclasses

import numpy as np
from astropy.table import Table

from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.sky import polar_from_offset, turn
from diffhci.io.folder import PathLike, staged_file
from diffhci.io.tables import result_table, write_table


@dataclasses.dataclass(frozen=True)
class Astrometry:
    """One row: the posterior's means, standard deviations and correlation, with the date and the band."""

    table: Table

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        with staged_file(path, overwrite=overwrite) as file:
            write_table(self.table, file)


@dataclasses.dataclass(frozen=True, repr=False)
class Spectrum:
    """Draws ``[draw, channel]`` of a source's flux, in multiples of each channel's PSF."""

    wavelengths_um: np.ndarray
    draws: np.ndarray
    unit: str

    @property
    def covariance(self) -> np.ndarray:
        return np.cov(self.draws.T)

    @property
    def table(self) -> Table:
        """Each row holds its row of the covariance too."""
        columns = {
            "wavelength_um": self.wavelengths_um,
            "flux": self.draws.mean(axis=0),
            "flux_err": self.draws.std(axis=0, ddof=1),
        }
        return result_table(columns | {"covariance": self.covariance}, flux_unit=self.unit)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        with staged_file(path, overwrite=overwrite) as file:
            write_table(self.table, file)


@dataclasses.dataclass(frozen=True, repr=False)
class Measurement:
    """Independent posterior draws of a source's ``flux``, and of its ``offsets_mas`` east and north."""

    flux: np.ndarray
    offsets_mas: np.ndarray
    map: LikelihoodMap
    spectrum: Spectrum | None = None

    @property
    def astrometry(self) -> Astrometry:
        mean_deg = polar_from_offset(self.offsets_mas.mean(axis=0))[1]
        sep_mas, pa_deg = polar_from_offset(turn(self.offsets_mas, 180 - mean_deg))  # away from the angle's edge
        draws = {"sep_mas": sep_mas, "pa_deg": pa_deg - 180 + mean_deg, "flux": self.flux}
        if self.map.star_flux is not None:
            draws["contrast"] = self.flux / self.map.star_flux
        row = {name: values.mean() for name, values in draws.items()}
        row |= {f"{name}_err": values.std() for name, values in draws.items()}
        row |= {"pa_deg": row["pa_deg"] % 360, "sep_pa_corr": np.corrcoef(sep_mas, pa_deg)[0, 1]}
        row |= {"epoch_mjd": self.map.epoch_mjd, "band": self.map.band}
        return Astrometry(result_table({name: [value] for name, value in row.items()}, flux_unit=self.map.unit))

    def __repr__(self) -> str:
        row = self.astrometry.table[0]
        return (
            f"<Measurement: {row['sep_mas']:.1f} +/- {row['sep_mas_err']:.1f} mas, PA {row['pa_deg']:.2f} +/- "
            f"{row['pa_deg_err']:.2f}, flux {row['flux']:.3g} +/- {row['flux_err']:.2g} {self.map.unit}>"
        )
