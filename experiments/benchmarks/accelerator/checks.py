"""Small computations whose results must agree between an accelerator and the CPU."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import tonga_optax
import tsne_init
from experiments import _cli, synthetic

STEP_COUNT = 12


class Result(NamedTuple):
    value: np.ndarray
    tolerance: float  # of the relative L2 error
    device: str


def _run_optimizer(optimizer: Any, shapes: dict[str, tuple[int, ...]], batch_size: int = 0) -> Any:
    """Returns the flat updates for fixed gradients, which are per example if `batch_size`."""
    rng, leading_shape = np.random.default_rng(0), (STEP_COUNT, *[batch_size] * bool(batch_size))
    params = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    gradients = {
        name: rng.standard_normal(leading_shape + shape, np.float32)
        for name, shape in shapes.items()
    }

    def step(state: optax.OptState, grads: Any) -> Any:
        updates, state = optimizer.update(grads, state, params)
        return state, ravel_pytree(updates)[0]

    return jax.jit(lambda xs: jax.lax.scan(step, optimizer.init(params), xs)[1])(gradients)


def compute_results(quick: bool) -> dict[str, Result]:
    """Runs each check on the default device."""
    shapes: dict[str, Any] = {"bias": (8,)} if quick else {"kernel": (200, 96), "bias": (96,)}
    values = {"tied_tonga updates": (_run_optimizer(tonga_optax.tied_tonga(1.0), shapes), 1e-2)}
    if not quick:
        values["tonga updates"] = _run_optimizer(tonga_optax.tonga(1.0), shapes), 1e-2
        batch_updates = _run_optimizer(tonga_optax.batch_tonga(1.0), shapes, batch_size=32)
        values["batch_tonga updates"] = batch_updates, 1e-2

    # The CPU searches exactly at this size, so the affinities differ only by rounding.
    x, _ = synthetic.generate_hierarchy(200 if quick else 3_100)
    result = tsne_init.tsne(x, progress=False)
    probe = np.random.default_rng(0).standard_normal(len(x))
    values["t-SNE affinities"] = result.affinities.to_scipy() @ probe, 1e-3
    # The descent amplifies rounding errors, so compare its quality and not its coordinates.
    values["t-SNE KL divergence"] = result.kl_divergence, 0.05
    preservation = tsne_init.metrics.neighbor_preservation(x, result.embedding, 10)
    values["t-SNE preservation at 10"] = preservation, 0.02
    device = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
    return {
        name: Result(np.asarray(value, float), tolerance, device)
        for name, (value, tolerance) in values.items()
    }


def compare_results(actual: dict[str, Result], expected: dict[str, Result]) -> list[_cli.TableRow]:
    rows = []
    for name, (value, tolerance, device) in actual.items():
        error = np.linalg.norm(value - expected[name].value) / np.linalg.norm(expected[name].value)
        rows.append(
            {
                "check": name,
                "device": device,
                "relative error": f"{error:.1e}",
                "tolerance": f"{tolerance:g}",
                "status": "passed" if error <= tolerance else "failed",
            }
        )
    return rows
