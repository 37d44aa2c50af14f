from lightcones import FAST_SYNTHESIS_OPTIONS


def test_status_bar_lists_results_and_runs_next_step(lab):
    lab.synthesis.param.update(FAST_SYNTHESIS_OPTIONS)
    lab.tab = "Validation"
    assert lab.status_bar.format_summary().endswith("none yet.")
    for tab, expected_count in (("Synthesis", 0), ("Synthesis", 1), ("Validation", 1), ("Evolution", 1)):
        lab.status_bar.run_next_step()
        lab.wait()
        assert (lab.tab, len(lab.ensemble)) == (tab, expected_count)
    sky = lab.cone
    lab.telescope.adopt()
    assert "observed for 1000 h" in lab.status_bar.format_summary()
    lab.cone = sky
    assert lab.status_bar.format_summary().endswith("1 realisation; 1 observation.")
