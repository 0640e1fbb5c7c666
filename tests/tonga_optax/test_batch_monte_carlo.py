"""Variational Monte Carlo on a transverse-field Ising chain, against exact diagonalization."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse.linalg

from tests.support import sample_normal
from tonga_optax import batch_tonga

SPIN_COUNT, SAMPLE_COUNT, STEP_COUNT = 10, 128, 200
BITS = 1 << np.arange(SPIN_COUNT)
STATES = np.arange(2**SPIN_COUNT)
SPINS = np.where(STATES[:, None] & BITS, 1, -1).astype(np.float32)
COUPLING_ENERGIES = -(SPINS * np.roll(SPINS, 1, axis=1)).sum(1)


def apply_hamiltonian(amplitudes):
    return COUPLING_ENERGIES * amplitudes - amplitudes[STATES[:, None] ^ BITS].sum(1)


def compute_log_amplitude(weights, spins):
    """A restricted Boltzmann machine without biases."""
    return jnp.log(jnp.cosh(spins @ weights)).sum(-1)


def compute_energy_error(optimizer, make_inputs):
    def take_step(carry, quantiles):
        weights, state = carry
        log_amplitudes = compute_log_amplitude(weights, SPINS)
        amplitudes = jnp.exp(log_amplitudes - log_amplitudes.max())
        cumulative = jnp.cumsum(amplitudes**2)
        samples = (cumulative[:-1] < quantiles[:, None] * cumulative[-1]).sum(1)
        energies = (apply_hamiltonian(amplitudes) / amplitudes)[samples]
        rows = jax.vmap(jax.grad(compute_log_amplitude), (None, 0))(
            weights, jnp.asarray(SPINS)[samples]
        )
        rows, extra_args = make_inputs(rows - rows.mean(0), energies - energies.mean())
        updates, state = optimizer.update(rows, state, weights, **extra_args)
        return (weights + updates, state), None

    quantiles = np.random.default_rng(0).random((STEP_COUNT, SAMPLE_COUNT), np.float32)
    train = jax.jit(lambda w: jax.lax.scan(take_step, (w, optimizer.init(w)), quantiles)[0][0])
    weights = np.asarray(train(0.05 * sample_normal(SPIN_COUNT, 2 * SPIN_COUNT)), float)
    amplitudes = np.cosh(SPINS @ weights).prod(1)
    energy = amplitudes @ apply_hamiltonian(amplitudes) / (amplitudes @ amplitudes)
    operator = scipy.sparse.linalg.LinearOperator(
        (len(STATES),) * 2, apply_hamiltonian, dtype=float
    )
    ground_energy = scipy.sparse.linalg.eigsh(operator, 1, which="SA", v0=amplitudes)[0][0]
    return abs(energy / ground_energy - 1)


@pytest.mark.optimized
def test_stochastic_reconfiguration_reaches_ground_state():
    optimizer = batch_tonga(optax.linear_schedule(0.05, 0, STEP_COUNT), damping=0.1)
    error = compute_energy_error(optimizer, lambda rows, energies: (rows, {"residuals": energies}))
    assert error < 1e-4


@pytest.mark.optimized
def test_natural_gradient_without_residuals_reaches_ground_state_at_documented_rate():
    optimizer = batch_tonga(optax.linear_schedule(0.5, 0, STEP_COUNT))
    error = compute_energy_error(optimizer, lambda rows, e: (2 * e[:, None, None] * rows, {}))
    assert error < 1e-3
