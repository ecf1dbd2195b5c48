"""The `kvstore` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from kvstore.errors import KVStoreError

_COMMANDS = {
    "serve": ("serve", "run a parameter server"),
    "launch": ("launch", "run a job's workers and servers on this host"),
    "certs": ("certs", "make the TLS certificates for a small cluster"),
    "status": ("observe.status", "show jobs, their workers, and who is being waited for"),
    "doctor": ("observe.doctor", "check this host and its servers, and suggest remedies"),
    "bench": ("observe.bench", "measure pushpull on your own workers and servers"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="kvstore", description="A key-value parameter store.")
    parser.add_argument("--version", action="version", version=version("kvstore-ps"))
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    try:
        for name, (module_name, summary) in _COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary)
            # Only the chosen one is imported: `launch` should not wait for the server's kernels.
            if words[:1] == [name]:
                module = importlib.import_module(f"kvstore_server.{module_name}")
                module.add_arguments(command)
                command.add_argument("-v", "--verbose", action="store_true", help="log more")
                command.set_defaults(run=module.run)
        args = parser.parse_args(words)
        level = logging.INFO if args.verbose else logging.WARNING
        logging.basicConfig(level=level, format="%(asctime)s %(name)s: %(message)s")
        return int(args.run(args))
    except KVStoreError as error:
        print(f"kvstore {words[0]}: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as from `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
