"""The names of settings and parameters, as the app shows them."""

import pytest

from eorlab_dashboard.widgets.labels import format_control_labels


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("It also holds xH; choose with `field`.", "It also holds xH; choose with “Field”."),
        ("Run at least 900 (`steps`); so short", "Run at least 900 (“Steps”); so short"),
        ("Run a campaign with yours (`layouts`, `sensitivity`).", "Run a campaign with yours."),
        (
            "Load `z_range=(7.5, 8.0)`, or use `cleaning='gp'`.",
            "Load “Redshift range” 7.5 to 8.0, or use “Cleaning” gp.",
        ),
        ("m_min fills its prior, as does r_mfp.", "M_min fills its prior, as does R_mfp."),
        ("`m_min` must be a number above 0, not -1.", "“M_min” must be a number above 0, not -1."),
        (
            "There is no file runs/m_min/a`field`.h5 or n_ion.h5.",
            "There is no file runs/m_min/a`field`.h5 or n_ion.h5.",
        ),
    ],
)
def test_settings_are_spelled_as_control_labels(message, expected):
    assert format_control_labels(message) == expected
