"""The target's fields."""

from eorlab.synthesis.target import Target
from lightcones import create_white_noise, load_demo_cutout
from synthesis_fields import CPU, DEFAULT_SETTINGS


def test_neutral_mask_is_invariant_to_channel_offsets():
    lightcone = load_demo_cutout()
    cube = lightcone.brightness_temp
    for values in (cube, cube - cube.mean((0, 1)), cube - 7):
        neutral_mask = Target(lightcone.replace(brightness_temp=values), DEFAULT_SETTINGS, CPU).neutral_mask.permute(
            1, 2, 0
        )
        assert (neutral_mask.numpy() != (cube != 0)).mean() < 1e-4
    assert not Target(create_white_noise(), DEFAULT_SETTINGS, CPU).has_bubbles
