"""A user's own optimizer, for `--optimizer-module`."""

from kvstore import optimizer


@optimizer.register
class SmallLion(optimizer.Optimizer):
    beta: float = 0.5

    def state_names(self):
        return ("momentum",)

    def update(self, step, weight, state):
        momentum = self.beta * state[0] + step.grad
        return weight - step.lr * optimizer.sign(momentum), momentum
