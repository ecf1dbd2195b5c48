"""`kvstore launch`: run a job's workers and servers on this host."""

import argparse
import shutil
from pathlib import Path

from kvstore.errors import InvalidArgumentError
from kvstore_server.launcher.job import Job, Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-n WORKERS] [-s SERVERS] [options] -- COMMAND..."
    parser.add_argument(
        "-n", "--num-workers", type=int, default=1, metavar="WORKERS", help="default: 1"
    )
    parser.add_argument(
        "-s",
        "--num-servers",
        type=int,
        default=1,
        metavar="SERVERS",
        help="default: 1; with 0, the workers use those in KVSTORE_SERVERS",
    )
    parser.add_argument(
        "--min-workers", type=int, metavar="K", help="go on after deaths while K workers remain"
    )
    parser.add_argument(
        "--max-restarts", type=int, default=0, metavar="N", help="restart what died, N times in all"
    )
    servers = parser.add_argument_group("passed on to each `kvstore serve`")
    servers.add_argument(
        "--optimizer-module",
        action="append",
        default=[],
        metavar="MODULE",
        help="import your own optimizers",
    )
    servers.add_argument("--max-memory", metavar="SIZE", help="the most that each server may hold")
    servers.add_argument(
        "--checkpoint-dir", type=Path, metavar="DIR", help="server N saves to DIR/server-N"
    )
    servers.add_argument("--checkpoint-every", metavar="INTERVAL", help="how often it saves")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each worker runs")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    server_options = [f"--optimizer-module={module}" for module in args.optimizer_module]
    if args.max_memory is not None:
        server_options.append(f"--max-memory={args.max_memory}")
    if args.checkpoint_every is not None:
        server_options.append(f"--checkpoint-every={args.checkpoint_every}")
    plan = Plan(
        command=command,
        num_workers=args.num_workers,
        num_servers=args.num_servers,
        min_workers=args.min_workers,
        max_restarts=args.max_restarts,
        server_options=server_options,
        checkpoint_dir=args.checkpoint_dir,
    )
    _check(plan)
    return Job(plan).run()


def _check(plan: Plan) -> None:
    if not plan.command:
        raise InvalidArgumentError("no command; try: kvstore launch -n 2 -- python train.py")
    if shutil.which(plan.command[0]) is None:
        hint = "; put `python` before it" if plan.command[0].endswith(".py") else ""
        raise InvalidArgumentError(f"{plan.command[0]!r} is not an executable program{hint}")
    for option, value, least in (
        ("--num-workers", plan.num_workers, 1),
        ("--num-servers", plan.num_servers, 0),
        ("--max-restarts", plan.max_restarts, 0),
    ):
        if value < least:
            raise InvalidArgumentError(f"{option}: expected at least {least}, got {value}")
    if plan.min_workers is not None and not 1 <= plan.min_workers <= plan.num_workers:
        raise InvalidArgumentError(
            f"--min-workers: expected 1 to {plan.num_workers}, got {plan.min_workers}"
        )
    if plan.num_servers == 0 and (plan.server_options or plan.checkpoint_dir):
        raise InvalidArgumentError("server options were given, but --num-servers is 0")
