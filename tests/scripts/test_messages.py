from utils.messages import note, progress


def test_a_note_during_short_work_leaves_no_bar_behind(capsys):
    for _ in progress(range(2), desc="embedding"):
        note("passed over")
    assert capsys.readouterr().err.split() == ["note:", "passed", "over"] * 2


def test_a_bar_that_stays_is_drawn_at_once(capsys):
    with progress(total=2, desc="training", stays=True):
        assert "training" in capsys.readouterr().err
