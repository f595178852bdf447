"""The file from which an interrupted search resumes."""

import time
import zipfile
from pathlib import Path

import numpy as np

from diffhci.core.errors import InputError
from diffhci.io.folder import FORMAT_VERSION, PathLike, check_format_version, staged_file
from diffhci.stacking.kernel import TopLists
from diffhci.stacking.scan import Checkpoint

EVERY_S = 20.0


def open_checkpoint(path: PathLike) -> Checkpoint:
    """What the file holds, if it exists. It is written every ``EVERY_S`` seconds, so short searches leave none."""
    last = time.monotonic()

    def save(checkpoint: Checkpoint) -> None:
        nonlocal last
        if time.monotonic() - last >= EVERY_S:
            _write(checkpoint, path)
            last = time.monotonic()

    return Checkpoint(_read(path) if Path(path).exists() else {}, save)


def _write(checkpoint: Checkpoint, path: PathLike) -> None:
    arrays = {"search_checkpoint_version": np.array(FORMAT_VERSION)}
    for key, (done, lists) in checkpoint.states.items():
        arrays |= {f"{key}.done": np.array(done), f"{key}.marks": lists.marks, f"{key}.rows": lists.rows}
    with staged_file(path, overwrite=True) as staged, staged.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def _read(path: PathLike) -> dict[str, tuple[int, TopLists]]:
    try:
        with np.load(path) as arrays:
            version = int(arrays["search_checkpoint_version"])
            keys = [name.removesuffix(".done") for name in arrays if name.endswith(".done")]
            states = {k: (int(arrays[f"{k}.done"]), TopLists(arrays[f"{k}.marks"], arrays[f"{k}.rows"])) for k in keys}
    except (ValueError, KeyError, EOFError, TypeError, IsADirectoryError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a whole checkpoint of a search. Remove it, or name another file.") from error
    check_format_version(version, path)
    return states
