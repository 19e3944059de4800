import sys

from gateway.core.model import Progress
from gateway.library.bars import progress_bars


def show(label):
    with progress_bars() as on_progress:
        for done in range(1001):
            on_progress(Progress(label, done * 1000, 1_000_000))


def test_a_log_gets_a_few_plain_lines(capsys):
    show("model\x1b[2J")
    lines = [f"model?[2J: {percent}% of 1.00MB" for percent in (0, 25, 50, 75, 100)]
    assert capsys.readouterr() == ("", "\n".join(lines) + "\n")


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    show("model")
    assert "\rmodel: 100%|" in capsys.readouterr().err
