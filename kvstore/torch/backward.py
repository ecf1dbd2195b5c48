"""What autograd says about the backward pass that is running.

PyTorch has no public calls for this. These are the ones that its own FSDP and hooks use.
"""

from collections.abc import Callable
from typing import Any

import torch


def is_running() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def at_end(finish: Callable[[], None]) -> None:
    """From a hook: call `finish` when the outermost backward pass has ended."""

    def on_end() -> None:
        # A reentrant checkpoint runs a pass of its own, inside a node of the outer one.
        outer = torch._C._current_autograd_node()
        if outer is None:
            finish()
            return
        following = [node for node, _ in outer.next_functions if node is not None]
        hooks = [node.register_prehook(on_return) for node in following]
        waiting.extend(hooks)

    def on_return(gradients: Any) -> None:
        if waiting:
            while waiting:
                waiting.pop().remove()
            at_end(finish)

    waiting: list[Any] = []
    torch.autograd.Variable._execution_engine.queue_callback(on_end)
