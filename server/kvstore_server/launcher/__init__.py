"""The machinery of `kvstore launch`."""
