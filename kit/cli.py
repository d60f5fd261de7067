"""The `kit` command."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from kit.errors import KitError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="kit", description="A notebook lab for attention and long context."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    lab = commands.add_parser(
        "lab",
        help="copy the notebooks to a folder and open JupyterLab",
        description="Copy the notebooks to DIR, keeping any that are there, and open JupyterLab on the quickstart. "
        "Further flags, written --flag=value, go to JupyterLab.",
    )
    lab.add_argument("folder", metavar="DIR", nargs="?", type=Path, default=Path("kit-notebooks"))

    bench = commands.add_parser(
        "bench",
        help="measure speed and memory against baselines",
        description="Run benchmarks, print their tables and goals, and write them as JSON. A missed goal is "
        "reported; the exit status is 1 only if one of the kit's kernels is wrong or fails.",
    )
    bench.add_argument(
        "names",
        metavar="NAME",
        nargs="*",
        help="kernels, attention, edits, attribute, layer, rope, convert, generate, train or stream (default: all)",
    )
    bench.add_argument(
        "--json", type=Path, default=Path("kit-bench.json"), help="default: %(default)s"
    )
    bench.add_argument(
        "--lengths", metavar="TOKENS", type=int, nargs="+", help="in place of each benchmark's own"
    )
    bench.add_argument(
        "--rounds", type=int, default=3, help="how often to repeat each measurement (default: 3)"
    )
    bench.add_argument(
        "--random-weights", action="store_true", help="do not try to download a model"
    )

    options, rest = parser.parse_known_args(arguments)
    try:
        if options.command == "lab":
            return open_lab(options.folder, rest)
        if rest:
            bench.error(f"unrecognized arguments: {' '.join(rest)}")
        from kit.bench.run import run_benchmarks

        return run_benchmarks(
            options.names, options.json, options.lengths, options.random_weights, options.rounds
        )
    except (KitError, OSError) as error:
        print(f"kit: {error}", file=sys.stderr)
        return 1


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the notebooks that `folder` lacks, and return all of them as they lie there."""
    package = Path(__file__).parent
    # A wheel carries them inside the package, and a checkout beside it.
    shipped = sorted(package.glob("notebooks/*.ipynb")) or sorted(
        package.parent.glob("notebooks/*.ipynb")
    )
    if not shipped:
        raise KitError(
            "This installation has no notebooks. Install the kit again, from a wheel or a checkout."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for notebook in shipped:
        target = folder / notebook.name
        if not os.path.lexists(target):
            Path(shutil.copyfile(notebook, folder / f".{notebook.name}.partial")).replace(target)
        elif target.is_file() and target.read_bytes() != notebook.read_bytes():
            print(f"Kept your {target}. Delete or rename it to get a fresh copy.")
    return [folder / notebook.name for notebook in shipped]


def open_lab(folder: Path, flags: Sequence[str]) -> int:
    folder = Path(os.path.expanduser(folder)).resolve()
    quickstart = copy_notebooks(folder)[0]
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}"]
    command += [f"--LabApp.default_url=/lab/tree/{quickstart.name}", *flags]
    # This turns on the saving of widget state. The user's own settings still apply, and stay as they are.
    config = [os.environ.get("JUPYTER_CONFIG_PATH"), str(Path(__file__).with_name("lab_config"))]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, config))
    if os.name != "posix":
        return subprocess.call(command)
    sys.stdout.flush()
    os.execv(
        sys.executable, command
    )  # so that signals, and the prompt on Ctrl-C, are JupyterLab's own
