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


def output_of(program, **options):
    return subprocess.check_output([sys.executable, "-c", program], text=True, **options)


def test_importing_the_kit_imports_nothing_heavy():
    imported = output_of("import kit, sys; kit.KitError; print(*sys.modules)").split()
    assert "kit.errors" in imported
    assert {"torch", "transformers", "matplotlib"}.isdisjoint(imported)


def test_the_subpackages_load_on_first_use():
    for name in ("kernels", "workbench"):
        assert kit.__getattr__(name).__name__ == f"kit.{name}"


def test_every_public_name_resolves():
    assert all(getattr(kit, name).__name__.endswith(name) for name in kit.__all__)


def test_lab_never_overwrites_a_users_edits(tmp_path, monkeypatch, capsys):
    commands = []
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(command))
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", "theirs")
    mine = tmp_path / NOTEBOOKS[0]
    mine.write_text("mine")
    cli.main(["lab", str(tmp_path), "--no-browser"])

    assert sorted(os.listdir(tmp_path)) == NOTEBOOKS
    assert mine.read_text() == "mine"
    assert "Kept your" in capsys.readouterr().out
    (command,) = commands
    assert command[-2:] == ["--LabApp.default_url=/lab/tree/01_quickstart.ipynb", "--no-browser"]
    config_paths = os.environ["JUPYTER_CONFIG_PATH"].split(os.pathsep)
    assert config_paths == ["theirs", str(ROOT / "kit" / "lab_config")]


def test_lab_on_a_file_is_a_plain_error(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["lab", str(tmp_path / "file")]) == 1
    assert "file" in capsys.readouterr().err


def test_the_wheel_carries_the_notebooks_and_the_front_end(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)

    program = "import kit.cli as cli; cli.copy_notebooks(cli.Path('mine')); print(cli.__file__)"
    assert output_of(program, cwd=tmp_path).startswith(str(tmp_path))
    assert sorted(os.listdir(tmp_path / "mine")) == NOTEBOOKS
    for pattern in ("*.js", "*.css", "*.json"):
        sources = list((ROOT / "kit").rglob(pattern))
        assert sources
        for source in sources:
            assert (tmp_path / source.relative_to(ROOT)).read_bytes() == source.read_bytes()
