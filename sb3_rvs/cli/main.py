"""The ``sb3-rvs`` command. Subcommands are imported lazily, so ``--help`` does not import torch."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path


def parse_range(text: str) -> range:
    """Convert ``"3"`` or the inclusive ``"10-19"`` to a range."""
    first, _, last = text.partition("-")
    if not (first.isdecimal() and (last or text).isdecimal() and int(first) <= int(last or first)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor a range such as 10-19")
    return range(int(first), int(last or first) + 1)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sb3-rvs",
        description="Offline RL for Stable-Baselines3. To pick an algorithm: python -m rl_zoo3.train --algo rvs_g",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    source = argparse.ArgumentParser(add_help=False)
    source.add_argument(
        "source",
        help="a Minari id or directory, a built-in recipe id, a CSV or Parquet file or directory, an npz or hdf5 file "
        "(D4RL, d3rlpy, robomimic, ManiSkill), a zarr directory or zip, or a LeRobot, ALOHA or ExORL directory",
    )
    loading = argparse.ArgumentParser(add_help=False, parents=[source])
    loading.add_argument("--env", help="environment id whose spaces and time limit the dataset must match")
    loading.add_argument("--time-limit", type=int, help="maximum episode length, if the source has no truncation flags")
    end_help = "how to treat episode ends that neither the source nor the time limit determines"
    loading.add_argument("--episode-end", choices=("terminated", "truncated"), help=end_help)
    loading.add_argument("--discrete", action=argparse.BooleanOptionalAction, help="whether the actions are discrete")
    loading.add_argument(
        "--observation-keys", nargs="+", metavar="KEY", help="observation keys to read from a robot dataset, in order"
    )
    size_help = "read a robot dataset's cameras, or a table's image files, at this size"
    loading.add_argument("--image-size", nargs=2, type=int, metavar=("HEIGHT", "WIDTH"), help=size_help)
    episodes_help = "episodes to read from a LeRobot or ALOHA dataset, as numbers or inclusive ranges: 3 10-19"
    loading.add_argument("--episodes", nargs="+", type=parse_range, metavar="N", help=episodes_help)
    table = loading.add_argument_group("tables", argument_default=argparse.SUPPRESS)
    table.add_argument(
        "--column",
        action="append",
        nargs="+",
        metavar=("ROLE", "NAME"),
        help="column names or patterns for a role: observations, actions, rewards, episode, terminals, timeouts, "
        "dones, time, next_observations, action_masks, propensities or categories; repeat it for each role, and omit "
        "NAME if the table has no such column; with '--column episode row', each row is an episode",
    )
    table.add_argument("--decimal", choices=".,", metavar="MARK", help="decimal separator, if it is ambiguous")
    table.add_argument("--encoding", help="text encoding, such as cp1252 (default: UTF-8)")
    table.add_argument("--sheet", help="name of the workbook's sheet, if several have the columns")
    loading.add_argument("--cache", type=Path, metavar="DIRECTORY", help="memory-map the dataset from this cache")

    demo = commands.add_parser("demo", help="train RvS-G to navigate a maze from random actions")
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), help="output directory (%(default)s)")
    demo.add_argument("--data-steps", type=int, default=200_000, help="random steps to collect (%(default)s)")
    demo.add_argument("--updates", type=int, default=20_000, help="gradient steps (%(default)s)")
    demo.add_argument("--episodes", type=int, default=100, help="evaluation episodes (%(default)s)")
    demo.add_argument("--seed", type=int, default=0, help="seed of collection, training and evaluation (%(default)s)")

    train = commands.add_parser("train", parents=[loading], help="learn a policy from a log, and report on its value")
    train.add_argument("output_directory", type=Path, help="directory for model.zip and report.html")
    train.add_argument("--updates", type=int, default=20_000, help="gradient steps (%(default)s)")
    train.add_argument("--gamma", type=float, default=0.99, help="discount factor (%(default)s)")
    train.add_argument("--seed", type=int, default=0, help="seed of training and evaluation (%(default)s)")

    inspect = commands.add_parser("inspect", parents=[loading], help="summarize a dataset")
    inspect.add_argument("--plot", type=Path, metavar="FILE", help="also save the histograms as an image")

    convert = commands.add_parser("convert", parents=[loading], help="convert a dataset to Minari's format")
    convert.add_argument("target", type=Path, help="output directory, which must be new")

    collect = commands.add_parser("collect", help="run an explorer in an environment, and record a Minari dataset")
    collect.add_argument("env", help="an environment id, such as sb3_rvs/WalkerStand-v0")
    explorers = "random, icm, disagreement, rnd, apt, proto, diayn, smm, aps, supervised or semi-supervised"
    collect.add_argument("explorer", help=explorers)
    collect.add_argument("target", type=Path, help="output directory; an interrupted recording in it is kept")
    collect.add_argument("-n", "--n-steps", type=int, default=100_000, help="steps to collect (%(default)s)")
    collect.add_argument("--seed", type=int, help="seed of the environment and the explorer")
    collect.add_argument("--paper-settings", action="store_true", help="use ExORL's larger and slower networks")

    relabel = commands.add_parser("relabel", parents=[source], help="copy a dataset with the rewards of another task")
    relabel.add_argument("task", help="a task of the dataset's domain, such as sb3_rvs/WalkerRun-v0")
    relabel.add_argument("target", type=Path, help="output directory, which must be new")

    export = commands.add_parser("export", help="export a saved policy to ONNX")
    export.add_argument("model", type=Path, help="model zip saved by one of this package's algorithms")
    export.add_argument("target", type=Path, help="the .onnx file to write")
    import_help = "modules that define a custom features extractor or policy class"
    export.add_argument("--import", dest="modules", nargs="+", default=[], metavar="MODULE", help=import_help)

    sweep = commands.add_parser("sweep", help="run a study: algorithms x datasets x settings x seeds")
    sweep.add_argument("study", type=Path, help="YAML study file; studies/ contains those of the papers")
    sweep.add_argument("--out", type=Path, help="output directory (runs/<name>); its finished runs are reused")
    sweep.add_argument("-j", "--jobs", type=int, help="number of parallel runs (one per CPU core)")
    sweep.add_argument("--ray", metavar="ADDRESS", help="run on the Ray cluster at this address")
    sweep.add_argument("--gpus", type=float, default=0, help="fraction of a GPU per run, with --ray (%(default)s)")
    sweep.add_argument("--dry-run", action="store_true", help="only validate the study and list the pending runs")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    arguments = vars(make_parser().parse_args(argv))
    command = arguments.pop("command")
    for role, *names in arguments.pop("column", ()):  # load_dataset takes one dict that maps roles to names.
        arguments.setdefault("columns", {}).setdefault(role, []).extend(names)
    if isinstance(ranges := arguments.get("episodes"), list):
        arguments["episodes"] = [number for numbers in ranges for number in numbers]
    try:
        importlib.import_module(f"sb3_rvs.cli.{command}").run(**arguments)
    except (ImportError, OSError, ValueError) as error:
        print(f"sb3-rvs {command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
