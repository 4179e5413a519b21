"""The ``kstgp-fast`` command. Each subcommand is a module with add_arguments() and run()."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import bench, demo, info

_COMMANDS = {
    "bench": (bench, "time the layers beside their peers, on your shapes and machine"),
    "demo": (demo, "train the paper's case study"),
    "info": (info, "show versions and backends, and check each backend"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kstgp-fast")
    parser.add_argument("--version", action="version", version=f"kstgp_fast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)
    try:
        status: int = args.run(args)
    except (ValueError, OSError) as error:
        print(f"kstgp-fast {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
