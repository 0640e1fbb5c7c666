"""The TONGA recurrence for one block, with dense matrices in float64."""

import numpy as np


def run_dense_tonga(
    gradients, *, rank=5, refresh_every=50, decay=0.995, damping=1.0, relative_damping=0.0,
    momentum=None, nesterov=False,
):  # fmt: skip
    """Returns the outputs (steps, size) for `gradients` (steps, size), and the final covariance."""
    gradients = np.asarray(gradients, np.result_type(gradients, np.float64))
    size = gradients.shape[1]
    covariance, trace, column_count, outputs = np.zeros((size, size)), 0, 0, []
    for step, gradient in enumerate(gradients):
        covariance = decay * covariance + np.outer(gradient, gradient.conj())
        column_count += 1
        ridge = damping(step) if callable(damping) else damping
        ridge += relative_damping * np.trace(covariance).real / column_count
        trace = gradient + (momentum or 0) * trace
        vector = gradient + momentum * trace if nesterov else trace
        outputs.append(np.linalg.solve(covariance + ridge * np.eye(size), vector))
        if (step + 1) % refresh_every == 0:
            values, vectors = np.linalg.eigh(covariance)
            covariance = (vectors * values)[:, -rank:] @ vectors[:, -rank:].conj().T
            column_count = min(column_count, rank)
    return np.array(outputs), covariance
