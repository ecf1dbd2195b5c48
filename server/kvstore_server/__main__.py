"""`python -m kvstore_server` is the `kvstore` command."""

import sys

from kvstore_server.cli import main

if __name__ == "__main__":
    sys.exit(main())
