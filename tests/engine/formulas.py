"""The optimizer table: each one's update in plain NumPy, and the options to try it with.

A formula takes the weights, the gradient, the state (any slot starts at 0), the rate, and the step's number from 1.
"""

import numpy as np

FORMULAS = {}
OPTIMIZERS = []  # (name, options)


def tried_with(*all_options):
    def enrol(formula):
        FORMULAS[formula.__name__] = formula
        OPTIMIZERS.extend((formula.__name__, options) for options in all_options)

    return enrol


@tried_with({}, {"momentum": 0.9}, {"momentum": 0.8, "nesterov": True})
def sgd(w, g, s, lr, t, momentum=0.0, nesterov=False):
    s["v"] = momentum * s["v"] + g
    return w - lr * (g + momentum * s["v"] if nesterov else s["v"])


@tried_with({}, {"beta1": 0.5, "beta2": 0.6, "eps": 1e-3, "amsgrad": True})
def adam(w, g, s, lr, t, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False):
    s["m"], s["v"] = beta1 * s["m"] + (1 - beta1) * g, beta2 * s["v"] + (1 - beta2) * g**2
    s["top"] = np.maximum(s["top"], s["v"]) if amsgrad else s["v"]
    return w - lr * s["m"] / (1 - beta1**t) / (np.sqrt(s["top"] / (1 - beta2**t)) + eps)


@tried_with({}, {"eps": 0.1})
def adagrad(w, g, s, lr, t, eps=1e-10):
    s["v"] = s["v"] + g**2
    return w - lr * g / (np.sqrt(s["v"]) + eps)


@tried_with({}, {"rho": 0.5, "eps": 1e-2})
def adadelta(w, g, s, lr, t, rho=0.9, eps=1e-6):
    s["v"] = rho * s["v"] + (1 - rho) * g**2
    delta = g * np.sqrt(s["u"] + eps) / np.sqrt(s["v"] + eps)
    s["u"] = rho * s["u"] + (1 - rho) * delta**2
    return w - lr * delta


@tried_with({}, {"alpha": 0.8, "eps": 1e-3, "momentum": 0.5, "centered": True})
def rmsprop(w, g, s, lr, t, alpha=0.99, eps=1e-8, momentum=0.0, centered=False):
    s["m"], s["v"] = alpha * s["m"] + (1 - alpha) * g, alpha * s["v"] + (1 - alpha) * g**2
    s["b"] = momentum * s["b"] + g / (np.sqrt(s["v"] - centered * s["m"] ** 2) + eps)
    return w - lr * s["b"]


@tried_with({}, {"momentum": 0.0})
def eg(w, g, s, lr, t, momentum=0.9):
    s["v"] = momentum * s["v"] - lr * g
    return w * np.exp(s["v"]) / np.sum(w * np.exp(s["v"]))
