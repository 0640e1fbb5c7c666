"""Standard nonlinear least-squares problems, with their standard initial parameters.

Sources: J. Moré, B. Garbow and K. Hillstrom, "Testing unconstrained optimization software", ACM
TOMS 7 (1981); and NIST's Statistical Reference Datasets for nonlinear regression, which are in the
public domain. nist.json holds NIST's data, initial values and certified sums of squares.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.numpy import arctan, cos, exp, pi, sin, sqrt


class Problem(NamedTuple):
    residual_fn: Callable[[Any, Any], Any]  # of the parameters (n,) and one example
    batch: Any
    initial_params: np.ndarray  # (initializations, n)
    certified_sum_of_squares: float | None = None


def _evaluate_gaussians(b: Any, x: Any) -> Any:
    peaks = b[2] * exp(-(((x - b[3]) / b[4]) ** 2)) + b[5] * exp(-(((x - b[6]) / b[7]) ** 2))
    return b[0] * exp(-b[1] * x) + peaks


def _evaluate_rational(b: Any, x: Any) -> Any:
    degree = len(b) // 2
    powers = x ** np.arange(1, degree + 1)
    return (b[0] + b[1 : degree + 1] @ powers) / (1 + b[degree + 1 :] @ powers)


def _evaluate_cycles(b: Any, x: Any) -> Any:
    phases = 2 * pi * x / jnp.array([12, b[3], b[6]])
    return b[0] + b[1::3] @ cos(phases) + b[2::3] @ sin(phases)


NIST_MODELS: dict[tuple[str, ...], Callable[[Any, Any], Any]] = {
    ("Bennett5",): lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    ("BoxBOD", "Misra1a"): lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    ("Chwirut1", "Chwirut2"): lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    ("DanWood",): lambda b, x: b[0] * x ** b[1],
    ("ENSO",): _evaluate_cycles,
    ("Eckerle4",): lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    ("Gauss1", "Gauss2", "Gauss3"): _evaluate_gaussians,
    ("Hahn1", "Kirby2", "Thurber"): _evaluate_rational,
    ("Lanczos1", "Lanczos2", "Lanczos3"): lambda b, x: b[::2] @ exp(-b[1::2] * x),
    ("MGH09",): lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    ("MGH10",): lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    ("MGH17",): lambda b, x: b[0] + b[1:3] @ exp(-x * b[3:]),
    ("Misra1b",): lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    ("Misra1c",): lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    ("Misra1d",): lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    ("Nelson",): lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),  # models log(y)
    ("Rat42",): lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    ("Rat43",): lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    ("Roszman1",): lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}


def _compute_helical_valley(p: Any) -> list[Any]:
    angle = arctan(p[1] / p[0]) / (2 * pi) + 0.5 * (p[0] < 0)
    return [10 * (p[2] - 10 * angle), 10 * (jnp.hypot(p[0], p[1]) - 1), p[2]]


def _compute_wood(p: Any) -> list[Any]:
    valleys = [10 * (p[1] - p[0] ** 2), 1 - p[0], sqrt(90) * (p[3] - p[2] ** 2), 1 - p[2]]
    return [*valleys, sqrt(10) * (p[1] + p[3] - 2), (p[1] - p[3]) / sqrt(10)]


def _compute_watson(p: Any) -> list[Any]:
    powers = (np.arange(1, 30)[:, None] / 29) ** np.arange(len(p))
    fit = powers[:, :-1] @ (np.arange(1, len(p)) * p[1:]) - (powers @ p) ** 2 - 1
    return [fit, p[0], p[1] - p[0] ** 2 - 1]


def _compute_variably_dimensioned(p: Any) -> list[Any]:
    total = np.arange(1, len(p) + 1) @ (p - 1)
    return [p - 1, total, total**2]


# Each is one example with several residuals: (residuals of the parameters, initial parameters).
MGH_SYSTEMS: dict[str, tuple[Callable[[Any], Any], Any]] = {
    "Rosenbrock": (lambda p: [10 * (p[1] - p[0] ** 2), 1 - p[0]], [-1.2, 1]),
    "Freudenstein-Roth": (
        lambda p: [
            p[0] - 13 + ((5 - p[1]) * p[1] - 2) * p[1],
            p[0] - 29 + ((p[1] + 1) * p[1] - 14) * p[1],
        ],
        [0.5, -2],
    ),
    "Powell badly scaled": (lambda p: [1e4 * p[0] * p[1] - 1, exp(-p).sum() - 1.0001], [0, 1]),
    "Brown badly scaled": (lambda p: [p[0] - 1e6, p[1] - 2e-6, p[0] * p[1] - 2], [1, 1]),
    "Beale": (
        lambda p: [y - p[0] * (1 - p[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)],
        [1, 1],
    ),
    "helical valley": (_compute_helical_valley, [-1, 0, 0]),
    "Powell singular": (
        lambda p: [
            p[0] + 10 * p[1],
            sqrt(5) * (p[2] - p[3]),
            (p[1] - 2 * p[2]) ** 2,
            sqrt(10) * (p[0] - p[3]) ** 2,
        ],
        [3, -1, 0, 1],
    ),
    "Wood": (_compute_wood, [-3, -1, -3, -1]),
    "Watson": (_compute_watson, np.zeros(9)),
    "penalty I": (lambda p: [sqrt(1e-5) * (p - 1), p @ p - 0.25], np.arange(1, 11)),
    "variably dimensioned": (_compute_variably_dimensioned, 1 - np.arange(1, 11) / 10),
    "trigonometric": (
        lambda p: len(p) - cos(p).sum() + np.arange(1, 11) * (1 - cos(p)) - sin(p),
        np.full(10, 0.1),
    ),
    "Brown almost-linear": (
        lambda p: [p[:-1] + p.sum() - len(p) - 1, p.prod() - 1],
        np.full(10, 0.5),
    ),
}
# (residual of the parameters and t, values of t, initial parameters)
MGH_CURVES: dict[str, tuple[Callable[[Any, Any], Any], np.ndarray, Any]] = {
    "Jennrich-Sampson": (lambda p, t: 2 + 2 * t - exp(t * p).sum(), np.arange(1.0, 11), [0.3, 0.4]),
    "Gulf": (
        lambda p, t: exp(-(abs(25 + (-50 * jnp.log(t)) ** (2 / 3) - p[1]) ** p[2]) / p[0]) - t,
        np.arange(1, 100) / 100,
        [5, 2.5, 0.15],
    ),
    "Box": (
        lambda p, t: exp(-t * p[0]) - exp(-t * p[1]) - p[2] * (exp(-t) - exp(-10 * t)),
        np.arange(1, 11) / 10,
        [0, 10, 20],
    ),
    "Brown-Dennis": (
        lambda p, t: (p[0] + t * p[1] - exp(t)) ** 2 + (p[2] + p[3] * sin(t) - cos(t)) ** 2,
        np.arange(1, 21) / 5,
        [25, 5, -5, -1],
    ),
    "Biggs": (
        lambda p, t: (
            (p[2] * exp(-t * p[0]) - p[3] * exp(-t * p[1]) + p[5] * exp(-t * p[4]))
            - (exp(-t) - 5 * exp(-10 * t) + 3 * exp(-4 * t))
        ),
        np.arange(1, 14) / 10,
        [1, 2, 1, 1, 1, 1],
    ),
}


def load_problems() -> dict[str, Problem]:
    """Returns all problems, sorted by name."""
    datasets = json.loads(Path(__file__).with_name("nist.json").read_text())
    problems = {
        name: _make_nist_problem(model, datasets[name], is_log_model=name == "Nelson")
        for names, model in NIST_MODELS.items()
        for name in names
    }
    for name, (function, params) in MGH_SYSTEMS.items():
        residual_fn = lambda p, _, function=function: jnp.hstack(function(p))  # noqa: E731
        problems[name] = Problem(residual_fn, np.zeros(1), np.array([params], float))
    for name, (curve_fn, times, params) in MGH_CURVES.items():
        problems[name] = Problem(curve_fn, times, np.array([params], float))
    return {name: problems[name] for name in sorted(problems, key=str.lower)}


def _make_nist_problem(model: Any, dataset: dict[str, Any], *, is_log_model: bool) -> Problem:
    x, y = np.array(dataset["x"]), np.array(dataset["y"])
    return Problem(
        lambda params, example: model(params, example[0]) - example[1],
        (x, np.log(y) if is_log_model else y),
        np.array(dataset["initial_params"]),
        dataset["certified_sum_of_squares"],
    )
