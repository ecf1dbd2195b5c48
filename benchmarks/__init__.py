"""Measures kvstore beside its peers. `docs/performance.md` describes the method.

The modules that a worker imports also run in MXNet's environment, on NumPy 1.23.
"""
