"""``posterior.nc``."""

from collections.abc import Mapping
from typing import Any

import arviz
import numpy as np
import xarray

from diffhci.io.folder import FORMAT_VERSION
from diffhci.orbits.orbit import REFERENCE_MJD


def posterior_tree(draws: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray], **attrs: Any) -> xarray.DataTree:
    """ArviZ data. It records the date that ``tau`` counts from, so that predictions never depend on a default."""
    tree = arviz.from_dict({"posterior": dict(draws), "sample_stats": dict(stats)})
    for node in (tree, tree["posterior"]):
        node.attrs.update(format_version=FORMAT_VERSION, tau_reference_mjd=REFERENCE_MJD, **attrs)
    return tree
