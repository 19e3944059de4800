"""The folder of saved states: its bound, its privacy, and whatever may happen to its files."""

import os
import random
import secrets
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gateway.promptcache.folder import ABANDONED_SECONDS, StateFolder, StateLabel
from gateway.promptcache.hashes import SlotContent, prefix_hashes

SIZE = 10_000


def label_of(key, size, age=0, shelf=None):
    """All hold the same prompt, so one outdates those on its shelf."""
    content = SlotContent(prefix_hashes([b"x"]), 1, 1)
    return StateLabel(shelf or secrets.token_hex(4), "chat", key, 1, content, 0.01, size, time.time() - age)


def put(folder, key, size=SIZE, age=0, shelf=None):
    label = label_of(key, size, age, shelf)
    part = folder.reserve(replace(label, size=size + 1000))
    part.write_bytes(key.encode() * size)
    folder.commit(part, label)
    return part.name[:32]


def keys(folder):
    return "".join(sorted(label.key for label in folder.labels.values()))


def used(folder):
    return sum(file.stat().st_size for file in folder.path.iterdir())


@pytest.fixture
def folder(tmp_path):
    return StateFolder(tmp_path / "prompts", 35_000, 3600)


def reopened(folder, size=35_000, max_age=3600):
    other = StateFolder(folder.path.parent, size, max_age)
    other.tidy()
    return other


def test_the_least_recently_used_go_first(folder):
    names = [put(folder, key) for key in "abc"]
    for age, name in zip((30, 20, 10), names, strict=True):
        os.utime(folder.path / f"{name}.json", (0, time.time() - age))
    folder.check_out(names[0], folder.labels[names[0]])
    put(folder, "d")
    assert keys(folder) == keys(reopened(folder)) == "acd"
    assert used(reopened(folder, size=15_000)) <= 15_000


def test_a_later_turn_takes_the_place_of_its_own_conversation(folder):
    for key in "abc":
        put(folder, key, shelf=key)
    put(folder, "C", shelf="c")
    assert keys(folder) == "Cab"


def test_a_state_larger_than_the_cache_evicts_nothing(folder):
    put(folder, "a")
    with pytest.raises(OSError, match="no room"):
        put(folder, "b", 40_000)
    assert keys(folder) == "a"


def test_a_disk_that_is_nearly_full_is_left_so(folder, monkeypatch):
    usage = shutil.disk_usage("/")._replace(total=10**9, free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="no room"):
        put(folder, "a")
    assert not used(folder)


def test_a_write_under_way_counts_and_is_not_seen_until_it_is_whole(folder):
    part = folder.reserve(label_of("z", 30_000))
    other = reopened(folder)
    assert not other.labels
    with pytest.raises(OSError, match="no room"):
        put(other, "a")
    os.utime(part, (0, time.time() - ABANDONED_SECONDS - 1))
    put(other, "a")
    assert not part.exists()


def test_a_short_write_leaves_nothing(folder):
    name, part = put(folder, "a"), folder.reserve(label_of("z", SIZE))
    part.write_bytes(b"x")
    with pytest.raises(OSError, match="only a part"):
        folder.commit(part, folder.labels[name])
    assert {file.stem for file in folder.path.iterdir()} == {name}


@pytest.mark.parametrize("label", [b"", b"{}", b"[1]", b"\xff\xfe", b'{"shelf": 1}'])
def test_a_broken_label_costs_only_its_state(folder, label):
    put(folder, "a")
    (folder.path / f"{put(folder, 'b')}.json").write_bytes(label)
    assert keys(reopened(folder)) == "a" and len(list(folder.path.iterdir())) == 2


def test_other_files_and_other_versions_are_left_alone(folder):
    put(folder, "a")
    others = [folder.path / "notes.json", folder.path.parent / "v2" / f"{'0' * 32}.state"]
    for file in others:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    folder.clear(lambda label: True)
    assert sorted(each for each in folder.path.parent.rglob("*") if each.is_file()) == sorted(others)


def test_a_state_expires_however_often_it_is_used(folder):
    name = put(folder, "a", age=100)
    put(folder, "b")
    folder.check_out(name, folder.labels[name])
    assert keys(reopened(folder, max_age=50)) == "b" and not list(folder.path.glob(f"{name}*"))


def test_only_the_owner_can_read_it_whatever_was_there(folder):
    folder.path.mkdir(parents=True)
    folder.path.chmod(0o777)
    put(folder, "a")
    assert [each.stat().st_mode & 0o777 for each in (folder.path, *folder.path.iterdir())] == [
        0o700,
        0o600,
        0o600,
    ]


def test_a_link_in_the_folders_place_is_refused(folder, tmp_path):
    folder.path.parent.mkdir()
    folder.path.symlink_to(tmp_path)
    with pytest.raises(PermissionError):
        put(folder, "a")


def test_gateways_on_one_folder_keep_its_bound_and_read_only_whole_states(folder):
    def work(seed):
        own, draw, read = reopened(folder, 100_000), random.Random(seed), 0
        for _ in range(25):
            put(own, draw.choice("abc"), draw.randrange(1, 20_000))
            with own._locked():
                assert used(own) <= 100_000
                own.refresh()
                for name, label in own.labels.items():
                    read += 1
                    assert own.check_out(name, label).read_bytes() == label.key.encode() * label.size
        return read

    with ThreadPoolExecutor(2) as threads:
        assert min(threads.map(work, range(2))) > 25
