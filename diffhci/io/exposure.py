"""One file or array of frames, and what its header says."""

import collections
import dataclasses
import glob
import os
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from scipy import ndimage

from diffhci.core.errors import InputError
from diffhci.io.fits_file import existing_file, header_number, open_fits, read_values
from diffhci.io.folder import PathLike

_DO_NOT_USE = 1


def expand(inputs: Any, folder: Path = Path()) -> list[Any]:
    """A list of inputs from one or several. Paths and patterns such as ``*.fits`` count from ``folder``."""
    items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    expanded = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            expanded.append(item)
        elif glob.has_magic(str(item)) and not (folder / item).exists():
            matches = sorted(glob.glob(str(item), root_dir=folder))  # noqa: PTH207 (the pattern may be absolute)
            if not matches:
                raise InputError(f"No file matches {folder / item}")
            expanded += [folder / match for match in matches]
        else:
            expanded.append(existing_file(folder / item))
    for file, count in collections.Counter(item.resolve() for item in expanded if isinstance(item, Path)).items():
        if count > 1:
            raise InputError(f"{file} is given twice, and would count as two observations.")
    return expanded


@dataclasses.dataclass(frozen=True)
class Exposure:
    """Planes ``[plane, y, x]`` that are NaN where flagged, their errors if known, and both headers."""

    name: str
    data: np.ndarray
    error: np.ndarray | None = None
    header: fits.Header = dataclasses.field(default_factory=fits.Header)

    def number(self, *keys: str) -> float | None:
        """The first of these keywords that the header has."""
        return next(
            (header_number(self.header, key, self.name) for key in keys if self.header.get(key) is not None), None
        )

    def position(self, *pairs: tuple[str, str]) -> np.ndarray | None:
        """The first of these keyword pairs that the header has, counting from 0."""
        found = ([self.number(key) for key in pair] for pair in pairs)
        return next((np.array(xy, float) - 1 for xy in found if None not in xy), None)

    @property
    def angle_deg(self) -> float | None:
        """The position angle of +y, from JWST's pointing keywords."""
        roll, offset, parity = map(self.number, ("ROLL_REF", "V3I_YANG", "VPARITY"))
        return None if roll is None else roll - (offset or 0.0) * (parity or -1.0)

    @property
    def mjd(self) -> float | None:
        return self.number("MJD-AVG", "EXPMID", "MJD-OBS")


def image_hdu(hdus: fits.HDUList, path: PathLike) -> Any:
    images = [hdu for hdu in hdus if hdu.is_image and hdu.shape]
    if "SCI" in hdus:
        return hdus["SCI"]
    if len(images) == 1 or (images and images[0] is hdus[0]):
        return images[0]
    found = ", ".join(f"{hdu.name or k} {hdu.shape}" for k, hdu in enumerate(images)) or "none"
    raise InputError(f"{path} needs one image, or an extension named SCI. Its images are: {found}.")


def read_exposure(item: Any, label: str, channels: int = 1) -> Exposure:
    """``label`` names an array in messages. The channels of one time follow each other."""
    if not isinstance(item, Path):
        if not hasattr(item, "__array__"):
            raise InputError(f"Frames must be paths or arrays, not {type(item).__name__}. For an HDU, give its .data.")
        return Exposure(label, _as_cube(np.ma.filled(np.ma.asarray(item, np.float32), np.nan), label, channels))
    with open_fits(item) as hdus:
        hdu = image_hdu(hdus, item)
        data = read_values(hdu, item, np.float32)
        extras = {}
        for name, dtype in (("ERR", np.float32), ("DQ", np.uint32)):
            if name in hdus and hdus[name].shape:
                extras[name] = read_values(hdus[name], item, dtype)
                if extras[name].shape != data.shape:
                    raise InputError(f"{item}: {name} has shape {extras[name].shape}, but the data have {data.shape}.")
        header = hdu.header + hdus[0].header
    if "DQ" in extras:
        data[extras["DQ"] & _DO_NOT_USE > 0] = np.nan
    cube = _as_cube(data, str(item), channels)
    return Exposure(
        str(item),
        cube,
        _by_time(extras["ERR"], str(item), channels).reshape(cube.shape) if "ERR" in extras else None,
        header,
    )


def _by_time(data: np.ndarray, name: str, channels: int) -> np.ndarray:
    """The channels are the first axis, or else the second."""
    if channels == 1:
        return data
    if data.ndim not in (3, 4) or channels not in data.shape[:-2]:
        raise InputError(
            f"{name} has shape {data.shape}, but with {channels} wavelengths (channel, frame, y, x) is expected."
        )
    return (data.swapaxes(0, 1) if data.ndim == 4 and len(data) == channels else data).reshape(-1, *data.shape[-2:])


def _as_cube(data: np.ndarray, name: str, channels: int) -> np.ndarray:
    data = _by_time(data, name, channels)
    if data.ndim < 2 or min(data.shape[-2:]) < 16 or not data.size or sum(n > 1 for n in data.shape[:-2]) > 1:
        raise InputError(
            f"{name} has shape {data.shape}, but an image (y, x) or a cube (frame, y, x) is expected, "
            "of 16 pixels a side or more. A spectral cube needs --wavelengths."
        )
    cube = data.reshape(-1, *data.shape[-2:])
    # Other tools fill masks and margins with zeros, which must not pass for data without noise.
    block, filled = np.ones((3, 3), bool), cube
    for k in (k for k, image in enumerate(cube) if np.count_nonzero(image) <= image.size - block.size):
        if (cores := ndimage.binary_erosion(zero := cube[k] == 0, block)).any():
            filled = cube.copy() if filled is cube else filled
            filled[k, ndimage.binary_propagation(cores, block, zero)] = np.nan
    if not any(np.isfinite(image).any() for image in filled):
        raise InputError(f"{name} has no usable pixel: all are zero, NaN or flagged.")
    return filled
