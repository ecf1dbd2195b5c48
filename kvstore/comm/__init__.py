"""Communicators: reduce, broadcast and all-reduce of whole groups over a set of devices."""
