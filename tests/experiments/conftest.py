import pytest

import diffhci as dh


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    """Two rolls and a reference, on coarse grids and narrow frames."""
    path = tmp_path_factory.mktemp("instrument") / "small.toml"
    path.write_text(
        'extends = "instruments/nircam_mask335r.toml"\n[grid]\npupil_px = 64\nwavelengths = 2\nhalf_width_px = 22\n'
    )
    return dh.simulate(instrument=str(path), star_jy=0.3, reference_jy=1.0)
