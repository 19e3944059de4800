"""The benchmark still runs, and refuses to measure what is broken. Nothing here judges a time."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import peers, report
from benchmarks.client import Answer, Broken, Client, chat, checked
from benchmarks.figures import Figure, Result, against_targets

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path):
    for file in (report.PAGE, report.RESULTS):
        (tmp_path / file).parent.mkdir()
    shutil.copy(ROOT / report.PAGE, tmp_path / report.PAGE)
    return tmp_path


def test_a_section_is_printed_and_its_headline_is_recorded_beside_every_miss(checkout):
    figures = [Figure("An earlier miss", 3, "x", "at most", 2), Figure("A detail", 1, "x", "at most", 2)]
    earlier = report.Run(result=Result(figures, ["An earlier table"]), setting="")
    report.record(checkout, "overhead", earlier, ["overhead"])
    command = [sys.executable, "-m", "benchmarks", "conversation", "--scale", "0.01", "--record-in", checkout]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    page, results = (checkout / report.PAGE).read_text(), (checkout / report.RESULTS).read_text()
    assert "Added to the next turn" in printed
    for kept in ("Added to the next turn", "An earlier miss", "An earlier table"):
        assert kept in page
    assert "A detail" not in page and "A detail" in results and "at scale 0.01" in results


async def test_only_whole_answers_count():
    with peers.modelless() as backend, peers.nginx([backend]) as nginx:
        async with Client(nginx.url) as client:
            plain, streamed = checked([await client.ask(chat(3, stream=each)) for each in (False, True)], 3)
        assert nginx.meter.cpu_seconds() > 0 and nginx.meter.resident_mib() > 0
    with pytest.raises(Broken):
        plain.check(4)
    _, *events = b"".join(streamed.reads).splitlines(keepends=True)
    for lost in (at for at, event in enumerate(events) if event.strip()):
        with pytest.raises(Broken):
            Answer(0, reads=events[:lost] + events[lost + 1 :]).check(3)


@pytest.mark.parametrize(
    ("value", "bound", "missed"),
    [(2, "at most", False), (2.01, "at most", True), (2, "at least", False), (1.99, "at least", True)],
)
def test_a_missed_target_is_called_missed(value, bound, missed):
    assert ("missed" in against_targets([Figure("A ratio", value, "x", bound, 2)])) == missed
