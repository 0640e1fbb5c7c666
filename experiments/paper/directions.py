"""Section 2: how likely each descent direction is to raise the true loss, and its expected gain."""

import functools

import numpy as np
from tqdm.auto import tqdm

from experiments import _cli

PARAMETER_COUNT, BATCH_SIZE, PRIOR_STD = 10, 10, 0.04  # the last two are the paper's n and σ


def simulate_directions(is_bayesian: bool, trial_count: int) -> list[_cli.TableRow]:
    """Measures the true directional derivative along −M g, for noisy g and several matrices M.

    If `is_bayesian`, each trial draws the true gradient from N(0, σ² I). Otherwise it is fixed.
    """
    rng, shape = np.random.default_rng(0), (trial_count, PARAMETER_COUNT)
    variances = np.logspace(-2, 1.5, PARAMETER_COUNT)  # the covariance C, in its eigenbasis
    true_gradients = PRIOR_STD * (rng.normal(size=shape) if is_bayesian else np.ones(shape))
    observed_gradients = true_gradients + np.sqrt(variances / BATCH_SIZE) * rng.normal(size=shape)
    preconditioners = {
        "gradient": np.ones(PARAMETER_COUNT),
        "C^(-1/2) g": variances**-0.5,
        "natural, C⁻¹ g": 1 / variances,
        "C⁻² g": variances**-2.0,
        "regularized, (I + C / nσ²)⁻¹ g": 1 / (1 + variances / (BATCH_SIZE * PRIOR_STD**2)),
    }
    rows = []
    for name, preconditioner in preconditioners.items():
        steps = -preconditioner * observed_gradients
        derivatives = (steps * true_gradients).sum(1) / np.linalg.norm(steps, axis=1)
        rows.append(
            {
                "setting": "Bayesian" if is_bayesian else "frequentist",
                "direction": name,
                "probability of a loss increase": f"{(derivatives > 0).mean():.4f}",
                "expected gain of a unit step": f"{-derivatives.mean():.4f}",
            }
        )
    return rows


def main(argv: list[str] | None = None) -> None:
    args = _cli.create_parser(__doc__).parse_args(argv)
    cache, rows = _cli.ResultCache(args, "directions"), []
    trial_count = 50_000 if args.quick else 1_000_000
    for is_bayesian in tqdm((True, False), disable=None):
        compute = functools.partial(simulate_directions, is_bayesian, trial_count)
        rows += cache.get_or_compute(is_bayesian, compute)
    _cli.report_table(args, "directions", rows)


if __name__ == "__main__":
    main()
