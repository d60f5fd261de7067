import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import kit
from kit import cli

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(path.name for path in ROOT.glob("notebooks/*.ipynb"))


def test_importing_the_kit_imports_nothing_heavy():
    program = "import kit, sys; kit.KitError; print(*{'torch', 'transformers', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_the_subpackages_load_on_first_use():
    assert [kit.__getattr__(name).__name__ for name in ("kernels", "workbench")] == [
        "kit.kernels",
        "kit.workbench",
    ]


def test_every_public_name_resolves():
    assert all(getattr(kit, name).__name__.endswith(name) for name in kit.__all__)


def test_lab_never_overwrites_a_users_edits(tmp_path, monkeypatch, capsys):
    commands = []
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(command))
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", "theirs")
    (tmp_path / NOTEBOOKS[0]).write_text("mine")
    cli.main(["lab", str(tmp_path), "--no-browser"])
    assert sorted(os.listdir(tmp_path)) == NOTEBOOKS
    assert (
        tmp_path / NOTEBOOKS[0]
    ).read_text() == "mine" and "Kept your" in capsys.readouterr().out
    assert commands[0][-2:] == [
        "--LabApp.default_url=/lab/tree/01_quickstart.ipynb",
        "--no-browser",
    ]
    assert os.environ["JUPYTER_CONFIG_PATH"].split(os.pathsep) == [
        "theirs",
        str(ROOT / "kit" / "lab_config"),
    ]


def test_lab_on_a_file_is_a_plain_error(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["lab", str(tmp_path / "file")]) == 1
    assert "file" in capsys.readouterr().err


def test_the_wheel_carries_the_notebooks_and_the_front_end(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    program = "import kit.cli as cli, pathlib; cli.copy_notebooks(pathlib.Path('mine')); print(cli.__file__)"
    assert subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, text=True
    ).startswith(str(tmp_path))
    assert sorted(os.listdir(tmp_path / "mine")) == NOTEBOOKS
    for pattern in ("*.js", "*.css", "*.json"):
        files = [path.relative_to(ROOT) for path in (ROOT / "kit").rglob(pattern)]
        assert files and all(
            (tmp_path / file).read_bytes() == (ROOT / file).read_bytes() for file in files
        )
