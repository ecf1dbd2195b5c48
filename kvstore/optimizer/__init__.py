"""Optimizers, and the operations from which a new one's formula is written."""

from kvstore.kernels.trace import Value, clip, maximum, norm, sign, sqrt, where
from kvstore.optimizer.base import Optimizer, Step, create, register
from kvstore.optimizer.formulas import (
    DCASGD,
    LAMB,
    NAG,
    SGD,
    AdaDelta,
    AdaGrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    Nadam,
    RMSProp,
    Signum,
)

__all__ = [
    "DCASGD",
    "LAMB",
    "NAG",
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Nadam",
    "Optimizer",
    "RMSProp",
    "Signum",
    "Step",
    "Value",
    "clip",
    "create",
    "maximum",
    "norm",
    "register",
    "sign",
    "sqrt",
    "where",
]
