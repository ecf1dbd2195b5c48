"""A strict stand-in for CuPy and NCCL that runs on the host.

`ordering`, `memory`, `machine` and `collectives` model the hardware. The other modules put CuPy's
names and signatures on that model, and `modules` makes them importable as `cupy`.
"""
