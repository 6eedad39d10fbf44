from ftrl_stream.config import Settings
from ftrl_stream.replay.sweep import variants_of


def test_keys_that_need_each_other_can_be_swept_together():
    variants = variants_of(Settings(), ["model.correct_late_clicks=true,false", "join.horizon=1h,2h"])
    assert len({(each.model.correct_late_clicks, each.join.horizon_ms) for each, _ in variants}) == 4


def test_a_key_is_one_axis_in_any_letter_case():
    variants = variants_of(Settings(), ["model.alpha=0.1", "MODEL.ALPHA=0.2,0.3"])
    assert [settings.model.alpha for settings, _ in variants] == [0.1, 0.2, 0.3]
