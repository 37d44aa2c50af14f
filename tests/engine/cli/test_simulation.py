"""`eorlab simulate` and `eorlab evolution`."""

import pandas as pd
import pytest

import eorlab


def test_commands_write_lightcone_coeval_box_and_comparison_figure(run_cli, tmp_path):
    assert run_cli("simulate", "--out", tmp_path / "a.h5", "--cells", 32, "--m-min", "20e8", "--seed", 2).code == 0
    assert eorlab.load(tmp_path / "a.h5").fingerprint == eorlab.simulate(cells=32, m_min=20e8, seed=2).fingerprint
    assert "already exists" in run_cli("simulate", "--out", tmp_path / "a.h5").err
    assert run_cli("simulate", "--out", tmp_path / "b.h5", "--cells", 32, "--coeval", 8.2).code == 0
    assert eorlab.load(tmp_path / "b.h5").fingerprint == eorlab.coeval_box(8.2, cells=32).fingerprint
    for name in ("figure.pdf", "figure.csv"):
        assert "z = 7.69" in run_cli("evolution", "--out", tmp_path / name, "--cells", 64, "--seeds", 2).out
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
    table = pd.read_csv(tmp_path / "figure.csv")
    assert {"coeval", "whole cone", "sPS", "ePS"} < set(table.series)
    assert {"7.69", "8.01", "8.35"} == set(table.panel.str.extract(r"z = ([\d.]+)")[0].dropna())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--m-min", 12), "--m-min must be a number at least 1e+07"),
        (("--n-ion", -1), "--n-ion must be"),
        (("--r-mfp", "nan"), "--r-mfp must be"),
        (("--z-min", 9), "z_max further above z_min"),
        (("--omega-m", 0.1, "--omega-b", 0.09), "at most half of --omega-m"),
        (("--seed", -1), "0 or more"),
        (("--coeval", 6, "--cells", 16), "outside the simulated band"),
        (("--cells", 1024, "--z-max", 30), "GB is available"),
    ],
)
def test_simulate_command_reports_invalid_settings(run_cli, tmp_path, options, message):
    result = run_cli("simulate", "--out", tmp_path / "a.h5", *options)
    assert result.code == 1
    assert message in result.err
    assert not list(tmp_path.iterdir())
