import numpy as np
import pytest

import eorlab
from eorlab_dashboard import Lab
from eorlab_dashboard.plots.numbers import tabulate_plot

TABLE = "z, k [1/Mpc], delta2 [mK^2], error [mK^2]\n8, 0.15, 18, 3\n8, 0.3, 21, 3\n"


def test_table_opens_like_a_cube_is_fitted_and_is_in_saved_work(lightcone, tmp_path):
    (tmp_path / "mine.csv").write_text(TABLE)
    lab = Lab(lightcone, folder=tmp_path)
    lab.inference.param.update(assume_heated=True, constraints="x_HI(8) = 0.8 +- 0.02")
    lab.lightcone.open("mine.csv")
    posterior = lab.inference.run()["table_fit"]
    assert (lab.tab, lab.inference.section, lab.cone) == ("Inference", "Band powers", lightcone)
    assert lab.inference.get_headline()[0] == f"x_HI = {posterior.neutral_fraction.item():.2f} at z = 8"
    table = tabulate_plot(lab.inference.figures["band_powers"].content)
    np.testing.assert_allclose(table[table.series == "z = 8"]["Δ² (mK²)"], [18, 21])
    np.testing.assert_allclose(table["Δ², upper end (mK²)"].dropna()[:2], posterior.predicted_delta2_95[:, 1])
    assert posterior.neutral_fraction.item() == pytest.approx(0.8, abs=0.05)
    assert "load_band_powers('mine.csv')" in lab.inference.code() and "x_HI(8) = 0.8" in lab.inference.code()

    lab.save_workspace(tmp_path / "work.zip")
    (restored := Lab()).open_workspace(tmp_path / "work.zip")
    np.testing.assert_allclose(restored.inference.band_powers.delta2, [18, 21])


def test_invalid_table_is_rejected_and_not_stored(lightcone, tmp_path):
    (tmp_path / "notes.txt").write_text("a, b\n1, 2\n")
    lab = Lab(lightcone, folder=tmp_path)
    with pytest.raises(eorlab.EorlabError, match=r"notes\.txt"):
        lab.lightcone.open("notes.txt")
    assert lab.workspace.store.list_artifacts() == []
