"""`kvstore serve`: run a parameter server."""

import argparse
import importlib
import ipaddress
import os
import re
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from kvstore.errors import InvalidArgumentError
from kvstore.settings import Address, Settings
from kvstore.wire import tokens
from kvstore.wire.hosts import resolve
from kvstore_server.observe.text import read_size
from kvstore_server.server import Server, ServerOptions
from kvstore_server.snapshots import Schedule

DEFAULT_PORT = 9091


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=DEFAULT_PORT, help="0 picks one (default: %(default)s)")
    add("--lane-port", type=_port, default=0, help="the TCP lane's port (default: a free one)")
    add("--advertise-lane-port", type=_port, default=0, help="that port as workers reach it")
    add("--tls", type=Path, metavar="DIR", help="a folder made by `kvstore certs`")
    add("--require-client-certificate", action="store_true", help="with --tls")
    add("--no-tls", action="store_true", help="allow plain text off loopback")
    add(
        "--optimizer-module",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module, which registers optimizers",
    )
    add("--max-memory", type=read_size, metavar="SIZE", help="such as 8G (default: all there is)")
    add("--checkpoint-dir", type=Path, metavar="DIR", help="save jobs here, and restore them")
    add(
        "--checkpoint-every",
        type=_schedule,
        metavar="INTERVAL",
        help="a number of steps, or a time such as 30s, 10m or 1h (default: 10m)",
    )
    add("--checkpoint-keep", type=int, default=3, metavar="N", help="default: %(default)s")
    add("--attached", action="store_true", help="exit once stdin has ended and no worker is left")
    add("--metrics-port", type=_port, metavar="PORT", help="serve Prometheus metrics (default: no)")
    add("--metrics-host", metavar="HOST", help="they need no token (default: 127.0.0.1)")
    add("--timeline", metavar="FILE", help="add to this Perfetto trace (default: KVSTORE_TIMELINE)")


def run(args: argparse.Namespace) -> int:
    host = args.host.strip("[] ").lower()
    _check_options(args, host)
    _import_optimizers(args.optimizer_module)
    given_token = os.environ.get("KVSTORE_TOKEN", "").strip()
    options = ServerOptions(
        token=given_token or _lasting_token(args.checkpoint_dir),
        host=host,
        port=args.port,
        lane_port=args.lane_port,
        advertised_lane_port=args.advertise_lane_port,
        tls=args.tls,
        require_client_certificate=args.require_client_certificate,
        max_memory=args.max_memory,
        checkpoint_dir=args.checkpoint_dir,
        checkpoint_every=args.checkpoint_every or Schedule(seconds=600),
        checkpoint_keep=args.checkpoint_keep,
        timeline=Settings.read_one("timeline", args.timeline),
    )
    server = Server(options)
    if args.metrics_port is not None:
        _serve_metrics(args, server)
    with ExitStack() as stack:
        if not given_token:
            path = tokens.publish_token(server.port, options.token)
            stack.callback(tokens.withdraw_token, server.port)
            print(f"the token is in {path}", file=sys.stderr)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        if args.attached:
            threading.Thread(target=_stop_with_stdin, args=(server,), daemon=True).start()
        server.start()  # only now, so that whoever gets an answer can find the token
        print(f"kvstore server listening on {Address(host, server.port)}", flush=True)
        server.run()
    return 0


def _check_options(args: argparse.Namespace, host: str) -> None:
    addresses = [ipaddress.ip_address(address.partition("%")[0]) for address in resolve(host)]
    is_exposed = not all(address.is_loopback for address in addresses)
    for is_wrong, problem in (
        (not addresses, f"--host {host!r} does not resolve to an address"),
        (args.tls and args.no_tls, "--tls and --no-tls contradict each other"),
        (args.require_client_certificate and not args.tls, "client certificates need --tls"),
        (args.checkpoint_every and not args.checkpoint_dir, "--checkpoint-every needs a folder"),
        (args.metrics_host and args.metrics_port is None, "--metrics-host needs --metrics-port"),
        (args.max_memory == 0, "--max-memory must be above 0"),
        (args.checkpoint_keep < 1, "--checkpoint-keep must be at least 1"),
        (
            is_exposed and not (args.tls or args.no_tls),
            f"{host} is not loopback, so it needs --tls DIR (see `kvstore certs`), or --no-tls",
        ),
    ):
        if is_wrong:
            raise InvalidArgumentError(problem)


def _serve_metrics(args: argparse.Namespace, server: Server) -> None:
    from kvstore_server.observe import metrics

    host = (args.metrics_host or "").strip("[] ").lower() or "127.0.0.1"
    address = metrics.serve(Address(host, args.metrics_port), server.status)
    print(f"metrics are at http://{address}/metrics", file=sys.stderr)


def _import_optimizers(modules: list[str]) -> None:
    if modules:
        sys.path.insert(0, os.getcwd())
    for module in map(str.strip, modules):
        try:
            if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", module) or module.endswith(".py"):
                raise ImportError("expected a module's name, as after `import`")
            importlib.import_module(module)
        except ImportError as error:
            raise InvalidArgumentError(f"--optimizer-module {module!r}: {error}") from None


def _lasting_token(checkpoint_dir: Path | None) -> str:
    """A server that restores jobs keeps its token, so that their workers can come back."""
    if checkpoint_dir is None:
        return tokens.new_token()
    path = checkpoint_dir / "token"
    try:
        checkpoint_dir.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="ascii") as file:
            if not (token := file.read().strip()):
                file.write(token := tokens.new_token())
    except OSError as error:
        raise InvalidArgumentError(f"--checkpoint-dir: {error}") from None
    return token


def _stop_with_stdin(server: Server) -> None:
    while os.read(0, 4096):
        pass
    server.stop_when_empty()


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected 0 to 65535, got {text!r}")
    return int(text)


def _schedule(text: str) -> Schedule:
    match = re.fullmatch(r"\s*(?:(\d+)\s*(?:steps?)?|(\d*\.?\d+)\s*([smh]))\s*", text.lower())
    if match is None or not float(match[1] or match[2]):
        raise argparse.ArgumentTypeError(f"expected steps, or a time such as 30s, got {text!r}")
    if match[1]:
        return Schedule(steps=int(match[1]))
    return Schedule(seconds=float(match[2]) * 60 ** "smh".index(match[3]))
