import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(shutil.which("make") is None, reason="make is not installed")
def test_make_lab_names_a_python_that_is_too_old_before_it_installs_anything(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(Path(__file__).parents[1] / name, tmp_path)
    pretend = "import sys; sys.version_info = (3, 9, 0); exec(sys.argv[2])"
    (old := tmp_path / "python").write_text(
        f"#!/bin/sh\nexec {sys.executable} -c '{pretend}' \"$@\"\n"
    )
    old.chmod(0o755)
    result = subprocess.run(
        ["make", "lab", f"PYTHON={old}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (
        result.returncode
        and "needs Python 3.11 or later" in result.stderr
        and "is 3.9" in result.stderr
    )
    assert not (tmp_path / ".venv").exists()
