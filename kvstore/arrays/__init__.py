"""Array intake: views of the callers' arrays, keys, and the checked groups that stores see."""
