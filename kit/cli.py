"""The `kit` command."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from kit.errors import KitError

PACKAGE = Path(__file__).parent


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="kit", description="A notebook lab for attention and long context."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    lab = commands.add_parser("lab", help="copy the notebooks to a folder and open JupyterLab")
    bench = commands.add_parser("bench", help="measure speed and memory against baselines")
    _describe_lab(lab)
    _describe_bench(bench)

    options, other_flags = parser.parse_known_args(arguments)
    if other_flags and options.command == "bench":
        bench.error(f"unrecognized arguments: {' '.join(other_flags)}")
    try:
        if options.command == "lab":
            return open_lab(options.folder, other_flags)
        return _run_bench(options)
    except (KitError, OSError) as error:
        print(f"kit: {error}", file=sys.stderr)
        return 1


def _describe_lab(lab: argparse.ArgumentParser) -> None:
    lab.description = (
        "Copy the notebooks to DIR, keeping any that are there, and open JupyterLab on the "
        "quickstart. Further flags, written --flag=value, go to JupyterLab."
    )
    lab.add_argument("folder", metavar="DIR", nargs="?", type=Path, default=Path("kit-notebooks"))


def _describe_bench(bench: argparse.ArgumentParser) -> None:
    bench.description = (
        "Run benchmarks, print their tables and goals, and write them as JSON. A missed goal is "
        "reported; the exit status is 1 only if a benchmark fails or finds a kernel wrong."
    )
    bench.add_argument(
        "names",
        metavar="NAME",
        nargs="*",
        help="kernels, alibi, soft_cap, window, head_scores, prefill, attention, edits, "
        "attribute, layer, rope, positions, convert, generate, train or stream "
        "(default: all)",
    )
    bench.add_argument(
        "--json", type=Path, default=Path("kit-bench.json"), help="default: %(default)s"
    )
    bench.add_argument(
        "--lengths",
        metavar="TOKENS",
        type=int,
        nargs="+",
        default=[],
        help="in place of each benchmark's own",
    )
    bench.add_argument(
        "--rounds", type=int, default=3, help="how often to repeat each measurement (default: 3)"
    )
    bench.add_argument(
        "--random-weights", action="store_true", help="do not try to download a model"
    )


def _run_bench(options: argparse.Namespace) -> int:
    from kit.bench.run import run_benchmarks  # it imports torch, which `kit lab` can do without

    return run_benchmarks(
        options.names,
        options.json,
        lengths=options.lengths,
        random_weights=options.random_weights,
        rounds=options.rounds,
    )


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the notebooks that `folder` lacks, and return all of them as they lie there."""
    shipped = _shipped_notebooks()
    folder.mkdir(parents=True, exist_ok=True)
    for notebook in shipped:
        target = folder / notebook.name
        if not os.path.lexists(target):
            staged = folder / f".{notebook.name}.partial"
            shutil.copyfile(notebook, staged)
            staged.replace(target)
        elif target.is_file() and target.read_bytes() != notebook.read_bytes():
            print(f"Kept your {target}. Delete or rename it to get a fresh copy.")
    return [folder / notebook.name for notebook in shipped]


def _shipped_notebooks() -> list[Path]:
    """A wheel carries them inside the package, and a checkout beside it."""
    for root in (PACKAGE, PACKAGE.parent):
        notebooks = sorted(root.glob("notebooks/*.ipynb"))
        if notebooks:
            return notebooks
    raise KitError(
        "This installation has no notebooks. Install the kit again, from a wheel or a checkout."
    )


def open_lab(folder: Path, flags: Sequence[str]) -> int:
    """Start JupyterLab on the quickstart in `folder`. On POSIX, it takes over this process."""
    folder = Path(os.path.expanduser(folder)).resolve()
    quickstart = copy_notebooks(folder)[0]
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}"]
    command += [f"--LabApp.default_url=/lab/tree/{quickstart.name}", *flags]

    # This turns on the saving of widget state. The user's own settings still apply, unchanged.
    config_paths = [os.environ.get("JUPYTER_CONFIG_PATH"), str(PACKAGE / "lab_config")]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(path for path in config_paths if path)

    if os.name != "posix":
        return subprocess.call(command)
    sys.stdout.flush()
    os.execv(sys.executable, command)  # so that signals, and the prompt on Ctrl-C, are its own
