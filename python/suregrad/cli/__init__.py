"""The `suregrad` command. Exit status: 0 healthy, 1 an error was found, 2 could not run."""

import argparse
import sys
import traceback
from collections.abc import Sequence

from suregrad._core.text import printable
from suregrad._core.version import __version__
from suregrad.cli import bench, doctor, info


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="suregrad",
        description="Fused training kernels whose gradients can be trusted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"suregrad {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    doctor.add_commands(commands)
    bench.add_command(commands)
    info.add_command(commands)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except KeyboardInterrupt:
        return 130
    except (ValueError, TypeError, MemoryError, RuntimeError, OSError) as error:
        print(f"suregrad: {printable(str(error))}", file=sys.stderr)
        return 2
    except Exception:  # Python's own status, 1, would say that an error was found
        traceback.print_exc()
        return 2
    return status
