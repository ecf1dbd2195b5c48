"""The built-in optimizers, with MXNet's formulas and defaults. AdamW follows PyTorch.

Each `update` is traced and compiled for the CPU and the GPU, so this is the only copy.
"""

import math
from collections.abc import Sequence

from kvstore.kernels.trace import Value, clip, maximum, norm, sign, sqrt, where
from kvstore.optimizer.base import Optimizer, Step, register

State = Sequence[Value]


def _blend(average: Value, sample: Value, decay: float) -> Value:
    return decay * average + (1 - decay) * sample


class _WithMomentum(Optimizer):
    momentum: float = 0.0

    def state_names(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()


class _WithMoments(Optimizer):
    learning_rate = 0.001
    beta1: float = 0.9
    beta2: float = 0.999

    def state_names(self) -> tuple[str, ...]:
        return ("mean", "variance")

    def moments(self, gradient: Value, state: State) -> tuple[Value, Value]:
        mean, variance = state
        return _blend(mean, gradient, self.beta1), _blend(variance, gradient * gradient, self.beta2)


@register
class SGD(_WithMomentum):
    """Gradient descent. The momentum includes the learning rate, as in MXNet."""

    def update(self, step: Step, weight: Value, state: State) -> State:
        descent = step.lr * (self.clipped(step.grad) + step.wd * weight)
        if not state:
            return (weight - descent,)
        momentum = self.momentum * state[0] - descent
        return weight + momentum, momentum


@register
class NAG(_WithMomentum):
    """Nesterov's accelerated gradient."""

    def update(self, step: Step, weight: Value, state: State) -> State:
        descent = step.lr * (self.clipped(step.grad) + step.wd * weight)
        if not state:
            return (weight - descent,)
        momentum = self.momentum * state[0] - descent
        return weight + (self.momentum * momentum - descent), momentum


@register
class Signum(_WithMomentum):
    """Steps by the sign of the momentum. `wd_lh` is decoupled weight decay."""

    momentum = 0.9
    wd_lh: float = 0.0

    def update(self, step: Step, weight: Value, state: State) -> State:
        if not state:
            return ((1 - step.lr * step.wd) * weight - step.lr * sign(step.grad),)
        gradient = self.clipped(step.grad) + step.wd * weight
        momentum = self.momentum * state[0] - (1 - self.momentum) * gradient
        return (1 - step.lr * self.wd_lh) * weight + step.lr * sign(momentum), momentum


@register
class DCASGD(_WithMomentum):
    """SGD that compensates for the delay of asynchronous gradients."""

    lamda: float = 0.04

    def state_names(self) -> tuple[str, ...]:
        return ("previous", *super().state_names())

    def starts_as_weight(self) -> tuple[str, ...]:
        return ("previous",)

    def update(self, step: Step, weight: Value, state: State) -> State:
        gradient = self.clipped(step.grad)
        compensation = self.lamda * gradient * gradient * (weight - state[0])
        descent = step.lr * (gradient + step.wd * weight + compensation)
        if not self.momentum:
            return weight - descent, weight
        momentum = self.momentum * state[1] - descent
        return weight + momentum, weight, momentum


@register
class Adam(_WithMoments):
    """Adam with L2 decay. Epsilon is added before the variance's bias is corrected."""

    epsilon: float = 1e-8

    def update(self, step: Step, weight: Value, state: State) -> State:
        mean, variance = self.moments(self.clipped(step.grad + step.wd * weight), state)
        rate = step.lr * math.sqrt(1 - self.beta2**step.t) / (1 - self.beta1**step.t)
        return weight - rate * mean / (sqrt(variance) + self.epsilon), mean, variance


@register
class AdamW(_WithMoments):
    """Adam with decoupled weight decay, equal to `torch.optim.AdamW`, its default decay too."""

    wd = 0.01
    epsilon: float = 1e-8

    def update(self, step: Step, weight: Value, state: State) -> State:
        mean, variance = self.moments(self.clipped(step.grad), state)
        scale = sqrt(variance) * (1 - self.beta2**step.t) ** -0.5 + self.epsilon
        descent = step.lr / (1 - self.beta1**step.t) * mean / scale
        return (1 - step.lr * step.wd) * weight - descent, mean, variance


@register
class Adamax(_WithMoments):
    """Adam with the infinity norm in place of the variance."""

    learning_rate = 0.002

    def state_names(self) -> tuple[str, ...]:
        return ("mean", "peak")

    def update(self, step: Step, weight: Value, state: State) -> State:
        gradient = self.clipped(step.grad + step.wd * weight)
        mean = _blend(state[0], gradient, self.beta1)
        peak = maximum(abs(gradient), self.beta2 * state[1])
        # An element whose gradients have all been zero stays put, where 0/0 would poison it.
        direction = mean / where(peak > 0, peak, 1)
        return weight - step.lr / (1 - self.beta1**step.t) * direction, mean, peak


@register
class Nadam(_WithMoments):
    """Adam with Nesterov momentum on a warming schedule."""

    epsilon: float = 1e-8
    schedule_decay: float = 0.004

    def _momentum(self, t: int) -> float:
        return self.beta1 * (1 - math.pow(0.96, t * self.schedule_decay) / 2)

    def _momentum_product(self, t: int) -> float:
        product = 1.0
        for earlier in range(self.begin_num_update + 1, t + 1):
            product *= self._momentum(earlier)
            if product < 1e-17:  # it no longer shows in 1 - product
                return 0.0
        return product

    def update(self, step: Step, weight: Value, state: State) -> State:
        gradient = self.clipped(step.grad + step.wd * weight)
        mean, variance = self.moments(gradient, state)
        now, following = self._momentum(step.t), self._momentum(step.t + 1)
        product = self._momentum_product(step.t)
        ahead = (1 - now) / (1 - product) * gradient + following / (1 - product * following) * mean
        scale = sqrt(variance * (1 / (1 - self.beta2**step.t))) + self.epsilon
        return weight - step.lr * ahead / scale, mean, variance


@register
class LAMB(_WithMoments):
    """Adam's direction, scaled by the ratio of the key's norm to that direction's norm."""

    epsilon: float = 1e-6
    lower_bound: float | None = None
    upper_bound: float | None = None
    bias_correction: bool = True

    def update(self, step: Step, weight: Value, state: State) -> State:
        mean, variance = self.moments(self.clipped(step.grad), state)
        first, second = mean, variance
        if self.bias_correction:
            first = mean * (1 / (1 - self.beta1**step.t))
            second = variance * (1 / (1 - self.beta2**step.t))
        direction = first / (sqrt(second) + self.epsilon) + step.wd * weight
        size, length = norm(weight), norm(direction)
        if self.lower_bound is not None:
            size = max(size, self.lower_bound)
        if self.upper_bound is not None:
            size = min(size, self.upper_bound)
        trust = size / length if size and length else 1.0
        return weight - step.lr * trust * direction, mean, variance


@register
class AdaGrad(Optimizer):
    """Divides by the root of all squared gradients so far."""

    eps: float = 1e-7

    def state_names(self) -> tuple[str, ...]:
        return ("history",)

    def update(self, step: Step, weight: Value, state: State) -> State:
        gradient = self.clipped(step.grad)
        history = state[0] + gradient * gradient
        return weight - step.lr * (gradient / sqrt(history + self.eps) + step.wd * weight), history


@register
class RMSProp(Optimizer):
    """Divides by a running root mean square. `centered` is Graves's form, with momentum gamma2."""

    learning_rate = 0.001
    gamma1: float = 0.9
    gamma2: float = 0.9
    epsilon: float = 1e-8
    centered: bool = False
    clip_weights: float | None = None

    def state_names(self) -> tuple[str, ...]:
        return ("variance", "mean", "momentum") if self.centered else ("variance",)

    def update(self, step: Step, weight: Value, state: State) -> State:
        gradient = self.clipped(step.grad + step.wd * weight)
        variance = _blend(state[0], gradient * gradient, self.gamma1)
        if not self.centered:
            weight = weight - step.lr * gradient / sqrt(variance + self.epsilon)
            return clip(weight, self.clip_weights), variance
        mean = _blend(state[1], gradient, self.gamma1)
        spread = maximum(variance - mean * mean, 0)  # rounding can take it below zero
        momentum = self.gamma2 * state[2] - step.lr * gradient / sqrt(spread + self.epsilon)
        return clip(weight + momentum, self.clip_weights), variance, mean, momentum


@register
class AdaDelta(Optimizer):
    """Takes its step size from past steps. As in MXNet, the learning rate is not used."""

    rho: float = 0.9
    epsilon: float = 1e-5

    def state_names(self) -> tuple[str, ...]:
        return ("variance", "delta")

    def update(self, step: Step, weight: Value, state: State) -> State:
        gradient = self.clipped(step.grad)
        variance = _blend(state[0], gradient * gradient, self.rho)
        change = gradient * sqrt((state[1] + self.epsilon) / (variance + self.epsilon))
        delta = _blend(state[1], change * change, self.rho)
        return weight - (change + step.wd * weight), variance, delta


@register
class Ftrl(Optimizer):
    """Follow the regularised leader. `lamda1` is the L1 strength, and `wd` the L2."""

    learning_rate = 0.1
    lamda1: float = 0.01
    beta: float = 1.0

    def state_names(self) -> tuple[str, ...]:
        return ("linear", "history")

    def update(self, step: Step, weight: Value, state: State) -> State:
        if step.lr == 0:  # frozen by a multiplier or by warm-up; the formula divides by the rate
            return weight, *state
        gradient = self.clipped(step.grad)
        history = state[1] + gradient * gradient
        root = sqrt(history)
        linear = state[0] + (gradient - (root - sqrt(state[1])) * weight * (1 / step.lr))
        shrunk = clip(linear, self.lamda1) - linear
        scale = (self.beta + root) * (1 / step.lr) + step.wd
        return shrunk / where(scale > 0, scale, 1), linear, history
