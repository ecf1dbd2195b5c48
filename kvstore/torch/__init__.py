"""Data-parallel training of PyTorch modules: a wrapper, and a hook for existing DDP code."""

from kvstore.torch.hook import register_comm_hook
from kvstore.torch.module import DataParallel

__all__ = ["DataParallel", "register_comm_hook"]
