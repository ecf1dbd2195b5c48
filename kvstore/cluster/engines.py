"""The engines that start workers, known by the variables that they set."""

import os
from typing import NamedTuple

from kvstore.errors import InvalidArgumentError
from kvstore.settings import Settings

# Innermost first: torchrun and mpiexec are often themselves started by Slurm.
_VARIABLES = (
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE"),
    # An sbatch script has SLURM_PROCID and SLURM_NTASKS too, but is no step, and runs once.
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Identity(NamedTuple):
    """A worker's place in its job."""

    rank: int
    num_workers: int


class Engine(NamedTuple):
    """What started this process, and as which of how many."""

    name: str
    rank: int
    size: int


def find_engine(settings: Settings) -> Engine | None:
    """The engine that started this job. One that counts other than `settings` is not this job's."""
    for name, rank_variable, size_variable in _VARIABLES:
        if os.environ.get(rank_variable) and os.environ.get(size_variable):
            engine = Engine(name, _read_count(rank_variable), _read_count(size_variable))
            return engine if settings.num_workers in (None, engine.size) else None
    return None


def identity(settings: Settings) -> Identity:
    """Rank and size from `settings`, else from torchrun, mpiexec or srun, else 0 of 1."""
    rank, num_workers = settings.rank, settings.num_workers
    if (rank is None or num_workers is None) and (engine := find_engine(settings)):
        rank, num_workers = engine.rank if rank is None else rank, engine.size
    if num_workers is None:
        num_workers = 1
    if rank is None and num_workers > 1:
        raise InvalidArgumentError(
            f"num_workers is {num_workers}, but this worker has no rank: "
            "pass rank= or set KVSTORE_RANK"
        )
    rank = rank or 0
    if rank >= num_workers:
        raise InvalidArgumentError(
            f"rank must be below num_workers, got rank {rank} and num_workers {num_workers}"
        )
    return Identity(rank, num_workers)


def _read_count(variable: str) -> int:
    text = os.environ[variable].strip()
    if not text.isdecimal():
        raise InvalidArgumentError(f"{variable}: expected a whole number, got {text!r}")
    return int(text)
