"""The errors of normalising over any sets of values, and the bounds of batch norm and its gradient."""

from __future__ import annotations

import numpy as np

from ..._numbers import FORMATS, Values, magnitude
from ...backend import Activation
from ...testing._terms import Terms, activated, sloped
from ..elementwise import activations
from .problems import BatchNorm, BatchNormBackward, Moments
from .reference import CHANNELS, Sets, channel_sums, parameters


def _normalised_error(sets: Sets, values: Values, unit: float) -> np.ndarray:
    return unit * (abs(values["x"]) + abs(sets.centre(values))) * sets.spread(values["rstd"])


def _affine_error(values: Values, normalised_error: np.ndarray, unit: float) -> np.ndarray:
    weight, bias = parameters(values)
    return normalised_error * abs(weight) + unit * (abs(bias) + abs(values.get("residual", np.zeros(()))))


def forward_errors(sets: Sets, terms: Terms, last: Activation | None, training: bool = True) -> Values:
    """Those of `mean`, `variance`, `rstd` and `y`."""
    values, unit = terms.values | terms.results, terms.unit
    rstd, deviation = values["rstd"], abs(values["x"] - sets.centre(values))
    mean = unit * sets.means(magnitude(values["x"])) * training
    variance = unit / rstd**2 + mean * (2 * sets.means(magnitude(deviation)) + mean)
    rstd_error = rstd * (unit + variance * rstd**2 / 2)
    normalised = _normalised_error(sets, values, unit) + sets.spread(mean * rstd) + deviation * sets.spread(rstd_error)
    y = _affine_error(values, normalised, unit)
    y = y if last is None else activated(last, sets.before_activation(values), y, terms)
    return {"mean": mean, "variance": variance, "rstd": rstd_error, "y": y}


def gradient_errors(sets: Sets, terms: Terms, last: Activation, training: bool = True, stored: str = "") -> Values:
    """`stored` is a dtype in which the gradient of the activation's input may be stored, and read again."""
    values = terms.values
    normalised, error = abs(sets.normalised(values)), _normalised_error(sets, values, terms.unit)
    if "y" in values:
        gate, gate_error = values["y"], terms.errors["y"]
    else:
        gate, gate_error = sets.before_activation(values), _affine_error(values, error, terms.unit)
    dz, dresidual = abs(activations.gradient(last, values["dy"], gate)), sloped(last, gate, gate_error, terms)
    doubt = dresidual + terms.unit * dz + (FORMATS[stored].spacing(dz) / 2 if stored else 0.0)
    products, gain = doubt * normalised + dz * error, abs(parameters(values)[0])
    dunit = gain * doubt
    if training:
        means = [sets.average(gain * array) for array in (doubt, products, dz * normalised)]
        dunit = dunit + means[0] + normalised * means[1] + error * means[2]
    dx = sets.spread(abs(values["rstd"])) * dunit
    return {"dx": dx, "dweight": channel_sums(products), "dbias": channel_sums(doubt), "dresidual": dresidual}


def moment_errors(x: np.ndarray, error: np.ndarray, unit: float) -> np.ndarray:
    """Of values that may each be off by `error`."""
    deviation, mean = abs(x - CHANNELS.average(x)), CHANNELS.means(unit * magnitude(x) + error)
    off = error + CHANNELS.spread(mean)
    return np.stack([mean, CHANNELS.means(unit * deviation**2 + off * (2 * deviation + off))])


def moments(problem: Moments, terms: Terms) -> Values:
    return {"moments": moment_errors(terms.values["x"], terms.errors["x"], terms.unit)}


def batch_norm(problem: BatchNorm, terms: Terms) -> Values:
    errors = forward_errors(CHANNELS, terms, problem.activation, problem.training)
    latest = {"running_mean": errors["mean"], "running_var": 2 * errors["variance"]}  # 2 covers unbiasing.
    return errors | {
        name: doubt + abs(problem.momentum) * latest[name] for name, doubt in terms.doubts(*latest).items()
    }


def batch_norm_backward(problem: BatchNormBackward, terms: Terms) -> Values:
    stored = problem.dresidual.dtype if problem.dresidual and problem.activation.formula != "clamp" else ""
    return gradient_errors(CHANNELS, terms, problem.activation, problem.training, stored)
