"""`kvstore certs`: make a TLS folder."""

import argparse
from pathlib import Path

from kvstore.wire.tls import make_certificates


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="the folder to fill; nothing is overwritten")
    parser.add_argument(
        "--hosts",
        nargs="+",
        action="extend",
        required=True,
        metavar="HOST",
        help="every name or IP address by which workers will reach a server",
    )


def run(args: argparse.Namespace) -> int:
    make_certificates(args.directory, " ".join(args.hosts).replace(",", " ").split())
    print(f"Wrote the certificates to {args.directory}.")
    print("Servers need ca.pem, server.pem and server.key: name their folder in --tls.")
    print("Workers need ca.pem, client.pem and client.key: name their folder in KVSTORE_TLS.")
    return 0
