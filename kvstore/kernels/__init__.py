"""The arithmetic: traced formulas, and the one pass over memory that runs them."""
