"""The names under which files hold diffhci's classes and their fields.

The keys and the fields here are the file format, and never change. When a class moves or is renamed, change only its
path. When an attribute is renamed, write its field as ``stored=attribute``. A new field needs a default, as earlier
files lack it. Paths are resolved only when a file is read, so this module depends on none of the layers above it.
"""

import pkgutil
from typing import Any, NamedTuple


class Stored(NamedTuple):
    """Locate a class or function as ``module:name`` in the package, and list its stored fields, parted by spaces."""

    path: str
    fields: str = ""

    def resolve(self) -> Any:
        """Import the class or function."""
        return pkgutil.resolve_name(f"diffhci.{self.path}")

    def attributes(self) -> dict[str, str]:
        """Return the name of the attribute that holds each stored field."""
        return {field.partition("=")[0]: field.rpartition("=")[2] for field in self.fields.split()}


_LIMITS = (
    "flux_limit threshold_sigma completeness false_alarm_prob epoch_mjd band unit star_flux throughput_corrected "
    "injections is_scatter name"
)

OBJECTS = {
    "Alignment": Stored("core.likelihood_map:Alignment", "star_mas north_deg scale"),
    "Axis": Stored("surveys.population:Axis", "low high slope reach"),
    "Blocks": Stored("interferometry.blocks:Blocks", "columns values starts order"),
    "Candidate": Stored(
        "detection.candidates:Candidate",
        "sep_mas pa_deg flux sep_mas_err pa_deg_err flux_err sep_pa_corr snr false_alarm_prob kind",
    ),
    "CompletenessMap": Stored("core.limits:CompletenessMap", f"{_LIMITS} grid fluxes snr"),
    "Detector": Stored(
        "learned.detector:Detector", "method settings weights domain losses null_angles_deg fingerprints held_out"
    ),
    "Domain": Stored("learned.detector:Domain", "pixel_scale_mas fwhm_mas outer_mas frames turn_deg"),
    "Drift": Stored("flip.drift:Drift", "mean_nm sigma_nm width_m"),
    "DualField": Stored(
        "interferometry.dual_field:DualField",
        "data noise wavelengths_um contrasts frequencies bandwidths pointing_mas fibre_mas",
    ),
    "Evolution": Stored("inference.evolution:Evolution", "log_mass_mjup log_age_myr magnitudes columns name"),
    "ExtendedLight": Stored(
        "pipeline.epoch.extended_light:ExtendedLight", "brightness error deconvolved grid unit shapes"
    ),
    "Fact": Stored("io.frames.facts:Metadatum", "value source status"),
    "FittedSources": Stored("core.fitted_sources:FittedSources", "offset_mas share whitening fwhm_mas"),
    "FixedSource": Stored("orbits.planet:FixedSource", "position_mas flux flux_unit"),
    "Forecast": Stored("pipeline.orbit.forecast:Forecast", "epoch_mjd offsets_mas missed"),
    "Frames": Stored(
        "core.frames:Frames",
        "data sigma angle_deg star_xy epoch_mjd distortion pixel_scale_mas band instrument jy_per_count capacitance "
        "wavefront wavelengths_um",
    ),
    "FreeFlux": Stored(
        "pipeline.epoch.free_flux:FreeFlux", "plane value offset_mas fluxes errors false_alarm_prob grid wavelengths_um"
    ),
    "FringeTerm": Stored(
        "interferometry.term:FringeTerm",
        "model star spectra width_mas known variances mimics floors freedom field_mas peaks_mas owners north_deg",
    ),
    "LikelihoodMap": Stored(
        "core.likelihood_map:LikelihoodMap",
        "flux sigma grid fwhm_mas epoch_mjd band unit star_flux dof rescaling response alignment throughput_corrected "
        "name exact fitted",
    ),
    "LimitMap": Stored("core.limits:LimitMap", f"{_LIMITS} grid"),
    "LimitOptions": Stored(
        "pipeline.epoch.limit_options:LimitOptions", "completeness false_alarm_prob injections seed"
    ),
    "MassLimits": Stored("pipeline.masses.limits:MassLimits", "limits scale"),
    "MassScale": Stored("pipeline.masses.scale:MassScale", "grid column zero_flux age_myr parallax_mas"),
    "MeasuredSpectrum": Stored("pipeline.epoch.measurement:MeasuredSpectrum", "wavelengths_um draws unit"),
    "Measurement": Stored("pipeline.epoch.measurement:Measurement", "flux offsets_mas map spectrum"),
    "Noise": Stored("interferometry.noise:FringeNoise", "whitening splits nuisance groups counts names"),
    "Nulled": Stored(
        "interferometry.nulling:Nulled", "data noise wavelengths_um contrasts frequencies bandwidths weights"
    ),
    "Nulls": Stored("pipeline.epoch.nulls_result:Nulls", "kinds planes like"),
    "Observation": Stored(
        "scene.observation:Observation",
        "star_jy instrument filter exposure_s rolls_deg planets references reference_jy reference_exposure_s dither "
        "reference_age_days reference_companions slew_drift_nm drift_repeats pointing_mas dither_error_mas "
        "star_offset_mas mask_offset_mas reference_shift_mas noise wavefront_scale radius_mas epoch_mjd",
    ),
    "Occurrence": Stored("surveys.occurrence:Occurrence", "population depths densities noise seed"),
    "Orbit": Stored("orbits.orbit:Orbit", "sma_au ecc inc_deg aop_deg pan_deg tau mtot_msun parallax_mas"),
    "Panel": Stored("report.benchmark_figures:Panel", "title unit sep_mas injected curves"),
    "Planet": Stored("orbits.planet:Planet", "orbit flux mass_mjup phase_function flux_unit"),
    "PointResponse": Stored("core.likelihood_map:PointResponse", "anchors_mas stamps"),
    "Pointing": Stored("pipeline.orbit.pointing:Pointing", "offset_mas fibre_mas draws_mas epoch_mjd"),
    "Population": Stored("surveys.population:PlanetPopulation", "mass sma"),
    "Prediction": Stored("pipeline.orbit.forecast:Prediction", "epoch_mjd offsets_mas"),
    "QuickLook": Stored("detection.quick_look:QuickLook", "grid as_read negated"),
    "Rival": Stored("stacking.tracks:Alternative", "score offsets_mas"),
    "Shot": Stored(
        "scene.sequence:Shot",
        "target star_jy exposure_s epoch_mjd angle_deg sources pointing_mas mask_mas drift_nm dither_mas colour "
        "background",
    ),
    "Simulation": Stored("pipeline.simulate:Simulation", "observation seed shots exposures light"),
    "SkyGrid": Stored("core.sky:SkyGrid", "shape star_xy pixel_scale_mas"),
    "TableResult": Stored("pipeline.file_result:TableResult", "kind rows words"),
    "Track": Stored(
        "stacking.tracks:Track",
        "offsets_mas brightness snr sigma groups visits orbit score shares peaks secure rivals extended "
        "spike_prob prob_bound",
    ),
    "Visibilities": Stored(
        "interferometry.visibilities:Visibilities",
        "data noise frequencies bandwidths colours mixing wrapped lengths levels diameter_mas",
    ),
    "Wavefront": Stored("core.frames:Wavefront", "opd_m width_m"),
    "lambert": Stored("orbits.phase:lambert"),
}
"""All that a file may ask to have built, field by field."""

RESULTS = {
    "Benchmark": Stored("benchmarking.result:Benchmark"),
    "Calibration": Stored("pipeline.calibrate:Calibration"),
    "DetectionProbability": Stored("pipeline.masses.detection_probability:DetectionProbability"),
    "Inspection": Stored("pipeline.inspection:Inspection"),
    "Limits": Stored("pipeline.epoch.limits:Limits"),
    "Posterior": Stored("pipeline.orbit.posterior:Posterior"),
    "Reduction": Stored("pipeline.epoch.reduction:Reduction"),
    "Run": Stored("pipeline.run:Run"),
    "Search": Stored("pipeline.orbit.search_result:Search"),
    "Survey": Stored("surveys.result:Survey"),
}
"""The results that write files of their own design, and are named in a summary or a table's header."""

_OBJECT_NAMES = {f"diffhci.{own.path}": name for name, own in OBJECTS.items()}
_RESULT_NAMES = _OBJECT_NAMES | {f"diffhci.{own.path}": name for name, own in RESULTS.items()}


def python_name(value: Any) -> str:
    """Return ``module:name`` for a class or function, or for the class of anything else."""
    named = value if hasattr(value, "__name__") else type(value)
    return f"{getattr(named, '__module__', '')}:{named.__name__}"


def stored_name(value: Any) -> str | None:
    """Return the key of a class or function in ``OBJECTS``. A user's subclass has none, as it may behave otherwise."""
    return _OBJECT_NAMES.get(python_name(value))


def result_name(kind: type) -> str:
    """Return the stored name of a class of results, or of the nearest of its bases that has one."""
    return next(_RESULT_NAMES[path] for path in map(python_name, kind.__mro__) if path in _RESULT_NAMES)
