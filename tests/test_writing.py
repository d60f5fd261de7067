from functools import partial

import pytest

import kit
from kit.writing import replacing_file, replacing_files
from tests.habits import interrupted
from tests.training.helpers import contents

OLD = {"config.json": b"old", "stale": b"old", "notes": b"mine"}
NEW = {"config.json": b"new", "added": b"new", "notes": b"mine"}


def write(folder):
    with replacing_files(folder, lambda _: [folder / "stale"]) as staging:
        for name in ("config.json", "added"):
            (staging / name).write_bytes(b"new")


def test_an_interrupt_at_any_line_leaves_the_old_files_or_the_new(tmp_path):
    outcomes = []
    for line in range(1000):
        folder = tmp_path / str(line)
        folder.mkdir()
        for name, data in OLD.items():
            (folder / name).write_bytes(data)
        fired = interrupted(partial(write, folder), line)
        files = contents(folder)
        outcomes.append({name: files[name] for name in files if not name.startswith(".partial")})
        if not fired:
            break
    assert all(outcome in (OLD, NEW) for outcome in outcomes)
    assert outcomes[0] == OLD
    assert contents(folder) == NEW
    assert len(outcomes) > 40


def test_a_move_that_fails_is_rolled_back(tmp_path):
    (tmp_path / "stale").write_bytes(b"old")
    (tmp_path / "config.json").mkdir()
    with pytest.raises(kit.KitError, match="as they were"):
        write(tmp_path)
    assert contents(tmp_path) == {"stale": b"old", "config.json": None}


def test_one_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "new" / "file"
    with replacing_file(path) as staged:
        staged.write_bytes(b"first")
    with pytest.raises(kit.KitError, match="No space"), replacing_file(path) as staged:
        staged.write_bytes(b"sec")
        raise OSError("No space left on device")
    assert contents(path.parent) == {"file": b"first"}
