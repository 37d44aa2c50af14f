import panel as pn
import pytest

import eorlab


def find_widget(tab, label):
    return next(widget for widget in tab.create_layout().select(pn.widgets.WidgetBase) if widget.label == label)


def test_parameters_and_widgets_sync_in_both_directions(lab):
    channel, seed = find_widget(lab.lightcone, "Channel"), find_widget(lab.synthesis, "Seed")
    lab.channel, lab.synthesis.seed = 5, 12
    assert (channel.value, seed.value, find_widget(lab.synthesis, "Channel").value) == (5, "12", 5)
    channel.value = 9
    assert lab.channel == 9
    lab.wavelet = (1, 4)
    assert (lab.wavelets.a, lab.wavelets.b) == (1, 4)
    lab.wavelets.a = 3
    assert lab.wavelet == (3, 4)


def test_invalid_value_is_reported_and_reverted(lab):
    with pytest.raises(eorlab.EorlabError, match="`seed` must be a whole number at least 0"):
        lab.synthesis.seed = -1
    z_range = find_widget(lab.validation, "Redshift range")
    for text in ("8.6 to nine", "8.8", "8,5 8,7", "8,5"):
        z_range.value = text
        assert f"Redshift range is “{text}”. Give two numbers" in lab.validation.messages.html
        assert (z_range.value, lab.validation.z_range) == ("", None)


@pytest.mark.parametrize(
    "text", ["8.55 8.7", "8.55,8.7", "8.55, 8.7", "8.55-8.7", "8.55 to 8.7", "(8.7; 8.55)", "8.55 – 8.7"]
)
def test_range_input_parses_each_format(lab, text):
    find_widget(lab.validation, "Redshift range").value = text
    assert (lab.validation.z_range, lab.validation.messages.html) == ((8.55, 8.7), "")
