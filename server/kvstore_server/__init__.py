"""The kvstore server, the launcher and the `kvstore` command."""
