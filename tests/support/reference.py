"""Optimizers and compression in plain NumPy, written from their published formulas."""

import math

import ml_dtypes
import numpy as np

_MOMENTS = {"learning_rate": 0.001, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
DEFAULTS = {
    "sgd": {"momentum": 0},
    "nag": {"momentum": 0},
    "adam": _MOMENTS,
    "adamw": {**_MOMENTS, "wd": 0.01},
    "adamax": {**_MOMENTS, "learning_rate": 0.002},
    "nadam": {**_MOMENTS, "schedule_decay": 0.004},
    "lamb": {
        **_MOMENTS,
        "epsilon": 1e-6,
        "lower_bound": 0,
        "upper_bound": math.inf,
        "bias_correction": True,
    },
    "adagrad": {"eps": 1e-7},
    "rmsprop": {
        "learning_rate": 0.001,
        "gamma1": 0.9,
        "gamma2": 0.9,
        "epsilon": 1e-8,
        "centered": False,
        "clip_weights": math.inf,
    },
    "adadelta": {"rho": 0.9, "epsilon": 1e-5},
    "ftrl": {"learning_rate": 0.1, "lamda1": 0.01, "beta": 1},
    "signum": {"momentum": 0.9, "wd_lh": 0},
    "dcasgd": {"momentum": 0, "lamda": 0.04},
}


class Weight:
    """One key under an optimizer, in float64."""

    def __init__(self, name, first, **hyperparameters):
        common = {"learning_rate": 0.01, "wd": 0, "rescale_grad": 1, "clip_gradient": math.inf}
        vars(self).update({**common, "begin_num_update": 0, **DEFAULTS[name], **hyperparameters})
        self.name = name
        self.t = self.begin_num_update
        self.value = np.array(first, np.float64)
        self.state = np.zeros((3, *self.value.shape))
        self.product = 1.0
        if name == "dcasgd":
            self.state[2] = self.value

    def step(self, grad, rows=Ellipsis):
        """Update from a dense gradient, touching only `rows`."""
        self.t += 1
        w = self.value[rows].copy()
        scaled = self.rescale_grad * np.asarray(grad, np.float64)[rows]
        g, h = (
            np.clip(x, -self.clip_gradient, self.clip_gradient)
            for x in (scaled, scaled + self.wd * w)
        )
        w, *state = self._update(w, g, h, *self.state[:, rows].copy())
        self.value[rows], self.state[:, rows] = w, state
        return self.value

    def _update(self, w, g, h, m, v, d):
        lr, wd, t = self.learning_rate, self.wd, self.t
        if self.name in ("adam", "adamw", "nadam", "lamb", "adamax"):
            x, b1, b2 = g if self.name in ("adamw", "lamb") else h, self.beta1, self.beta2
            m = b1 * m + (1 - b1) * x
            v = np.maximum(b2 * v, abs(x)) if self.name == "adamax" else b2 * v + (1 - b2) * x**2
            m_hat, v_hat = m / (1 - b1**t), v / (1 - b2**t)
        match self.name:
            case "sgd":
                m = self.momentum * m - lr * (g + wd * w)
                w = w + m
            case "nag":
                u = lr * (g + wd * w)
                m = self.momentum * m - u
                w = w + self.momentum * m - u
            case "adam":
                w = w - lr * math.sqrt(1 - b2**t) * m_hat / (np.sqrt(v) + self.epsilon)
            case "adamw":
                w = w - lr * (wd * w + m_hat / (np.sqrt(v_hat) + self.epsilon))
            case "adamax":
                w = w - lr * m_hat / np.where(v == 0, 1, v)
            case "nadam":
                now, then = (b1 * (1 - 0.96 ** (n * self.schedule_decay) / 2) for n in (t, t + 1))
                self.product *= now
                u = (1 - now) * h / (1 - self.product) + then * m / (1 - self.product * then)
                w = w - lr * u / (np.sqrt(v_hat) + self.epsilon)
            case "lamb":
                first, second = (m_hat, v_hat) if self.bias_correction else (m, v)
                u = first / (np.sqrt(second) + self.epsilon) + wd * w
                a = np.clip(np.linalg.norm(w), self.lower_bound, self.upper_bound)
                b = np.linalg.norm(u)
                w = w - lr * u * (a / b if a and b else 1)
            case "adagrad":
                v = v + g**2
                w = w - lr * (g / np.sqrt(v + self.eps) + wd * w)
            case "rmsprop":
                v = self.gamma1 * v + (1 - self.gamma1) * h**2
                if self.centered:
                    m = self.gamma1 * m + (1 - self.gamma1) * h
                carried = self.gamma2 * d if self.centered else 0
                d = carried - lr * h / np.sqrt(v - m**2 + self.epsilon)
                w = np.clip(w + d, -self.clip_weights, self.clip_weights)
            case "adadelta":
                v = self.rho * v + (1 - self.rho) * g**2
                u = g * np.sqrt(d + self.epsilon) / np.sqrt(v + self.epsilon)
                d = self.rho * d + (1 - self.rho) * u**2
                w = w - u - wd * w
            case "ftrl":
                m = m + g - (np.sqrt(v + g**2) - np.sqrt(v)) * w / lr
                v = v + g**2
                w = (np.sign(m) * self.lamda1 - m) / ((self.beta + np.sqrt(v)) / lr + wd)
                w = np.where(abs(m) > self.lamda1, w, 0)
            case "signum" if self.momentum:
                m = self.momentum * m - (1 - self.momentum) * (g + wd * w)
                w = (1 - lr * self.wd_lh) * w + lr * np.sign(m)
            case "signum":
                w = (1 - lr * wd) * w - lr * np.sign(g)
            case "dcasgd":
                m = self.momentum * m - lr * (g + wd * w + self.lamda * g**2 * (w - d))
                d, w = w, w + m
        return w, m, v, d


class Compressor:
    """One sender's compression of one float32 key."""

    def __init__(self, type, threshold=0.5, ratio=0.01):
        self.type, self.threshold, self.ratio = type, np.float32(threshold), ratio
        self.residual = np.float32(0)

    def send(self, grad):
        if self.type in ("fp16", "bf16"):
            half = np.float16 if self.type == "fp16" else ml_dtypes.bfloat16
            return grad.astype(half).astype(np.float32)
        owed = self.residual + grad
        if self.type == "2bit":
            sent = np.sign(owed) * self.threshold * (abs(owed) >= self.threshold)
        elif self.type == "1bit":
            sent = np.where(owed > self.threshold, 1, -1).astype(np.float32)
        else:
            smallest_sent = np.sort(abs(owed), axis=None)[-math.ceil(self.ratio * owed.size)]
            sent = owed * (abs(owed) >= smallest_sent)
        self.residual = owed - sent
        return sent


def total(arrays, divisor=1):
    """The sum from left to right, with half types added in float32."""
    dtype = arrays[0].dtype
    result = arrays[0].astype(np.float32 if dtype.itemsize == 2 else dtype)
    for array in arrays[1:]:
        result = result + array.astype(result.dtype)
    return np.asarray(result / divisor if divisor > 1 else result).astype(dtype)
