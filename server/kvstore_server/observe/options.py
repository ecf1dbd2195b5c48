"""The options by which a command names servers, as a worker's settings do."""

import argparse
from typing import Any


def add_server_options(parser: argparse.ArgumentParser, otherwise: str) -> None:
    parser.add_argument(
        "servers", nargs="*", metavar="HOST:PORT", help=f"default: KVSTORE_SERVERS, or {otherwise}"
    )
    parser.add_argument("--tls", metavar="DIR", help="default: KVSTORE_TLS")
    # There is no option for it, since every user of a host can read a command line.
    parser.epilog = "The token is read from KVSTORE_TOKEN."


def server_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Those options, as keywords of `kvstore.create`."""
    return {"servers": ",".join(args.servers) or None, "tls": args.tls}
