"""Differentiable high-contrast imaging: one JAX model from orbits and wavefronts to pixels.

Names are imported on first use, so that the numerical packages load without astropy or Matplotlib.
"""

import importlib
from typing import Any

_HOMES = {
    "FixedSource": "orbits.planet",
    "Frames": "core.frames",
    "InputError": "core.errors",
    "Instrument": "optics.instrument",
    "LikelihoodMap": "core.likelihood_map",
    "Orbit": "orbits.orbit",
    "PSFModel": "scene.psf_model",
    "Planet": "orbits.planet",
    "Scene": "scene.scene",
    "SimulatedTelescope": "scene.simulate",
    "Star": "io.star",
    "calibrate": "pipeline.calibrate",
    "demo": "pipeline.demo",
    "fit": "pipeline.fit",
    "from_stpsf": "io.stpsf",
    "inject": "pipeline.simulate",
    "optical_response": "scene.scene",
    "read": "io.visit",
    "read_calibration": "io.calibration",
    "read_limits": "io.limits",
    "read_map": "io.maps",
    "reduce": "pipeline.reduce",
    "run": "pipeline.run",
    "sample": "pipeline.sample",
    "sample_orbit": "inference.priors",
    "search": "pipeline.search",
    "simulate": "pipeline.simulate",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("diffhci")
    if name not in _HOMES:
        raise AttributeError(f"module 'diffhci' has no attribute {name!r}")
    return getattr(importlib.import_module(f"diffhci.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
