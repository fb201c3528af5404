"""The command line's grammar, made from the catalog. Nothing slow is imported here."""

from __future__ import annotations

import argparse
from dataclasses import fields
from importlib.metadata import version
from types import UnionType
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

from ormf.pipeline.catalog import JOBS, TOOLS, Entry

_DESCRIPTION = "Split data of any size into what is regular and what is not: X ≈ W H + S."
_EXAMPLES = """\
examples:
  ormf demo
  ormf separate clip.mp4 out.zarr && ormf export out.zarr moving.mp4
  ormf factorize sst.nc out.zarr && ormf report out.zarr report.html

Running a command again resumes it, or takes only what is new."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ormf: {message}; see `{self.prog} --help`.\n")


def _how_typed(hint: Any) -> dict[str, Any]:
    if isinstance(hint, UnionType):
        hint = get_args(hint)[0]
    if hint is bool:
        return {"action": "store_true"}
    if get_origin(hint) is tuple:
        kinds = get_args(hint)
        return {"type": kinds[0]} | ({"action": "append"} if kinds[-1] is ... else {"nargs": len(kinds)})
    return {"type": hint if hint in (int, float) else str}


def _add_entry(commands: Any, entry: Entry) -> None:
    description = entry.help[0].upper() + entry.help[1:] + "."
    parser = commands.add_parser(entry.name.split()[-1], help=entry.help, description=description)
    parser.set_defaults(entry=entry)
    for name, explanation in entry.paths.items():
        parser.add_argument(
            name, nargs="?" if name in entry.optional else None, metavar=name.upper(), help=explanation
        )
    hints = get_type_hints(entry.options)
    for each in fields(entry.options):
        keywords = {key: value for key, value in each.metadata.items() if value} | _how_typed(
            hints[each.name]
        )
        keywords["help"] = keywords["help"].replace("%", "%%")
        flag = f"--{each.name.rstrip('_').replace('_', '-')}"  # `from` is a keyword in Python
        parser.add_argument(flag, dest=each.name, default=argparse.SUPPRESS, **keywords)
    if entry.name in JOBS:
        explanation = "run as a Prefect flow (default: only when a Prefect server is configured)"
        parser.add_argument("--prefect", action="store_true", help=explanation)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "ormf",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("ormf"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    demo = commands.add_parser("demo", help="separate a generated scene through Prefect, and draw the result")
    demo.add_argument(
        "folder", nargs="?", default="ormf-demo", metavar="DIR", help="where to write (default: ormf-demo)"
    )
    for entry in JOBS.values():
        if " " not in entry.name:
            _add_entry(commands, entry)
    network = commands.add_parser("network", help="learn a network's motifs, rebuild it, or score links")
    steps = network.add_subparsers(metavar="STEP", title="steps", required=True)
    for entry in JOBS.values():
        if entry.name.startswith("network "):
            _add_entry(steps, entry)
    schedule = commands.add_parser("schedule", help="run a job on a cron or an interval")
    schedule.add_argument(
        "job_file", metavar="JOB.toml", help='job = "factorize", input, output, cron or every, and options'
    )
    schedule.add_argument(
        "--port",
        type=int,
        default=4200,
        help="of the server started where none is configured (default: 4200)",
    )
    for entry in TOOLS.values():
        _add_entry(commands, entry)
    return parser
