"""Trains a model and embeds data with only the core dependencies installed."""

import importlib.resources

import jax
import numpy as np

settings = dict(jax.config.values)

import tonga_optax  # noqa: E402
import tsne_init  # noqa: E402

assert settings.items() <= jax.config.values.items(), "an import changed a JAX setting"
for package in (tonga_optax, tsne_init):
    assert "site-packages" in package.__file__
    assert importlib.resources.files(package).joinpath("py.typed").is_file()

x = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)
optimizer = tonga_optax.tied_tonga(0.05)


def take_step(carry, _):
    weights, state = carry
    loss, gradient = jax.value_and_grad(lambda w: ((x @ w - x) ** 2).mean())(weights)
    updates, state = optimizer.update(gradient, state, weights)
    return (weights + updates, state), loss


weights = jax.numpy.zeros((5, 5))
losses = jax.lax.scan(take_step, (weights, optimizer.init(weights)), length=100)[1]
assert losses[-1] < 0.05 * losses[0]
y = tsne_init.tsne(x).embedding
assert tsne_init.metrics.neighbor_preservation(x, y) > 0.4

for extra, use in {"sklearn": lambda: tsne_init.TSNE, "plot": lambda: tsne_init.plot(y)}.items():
    try:
        use()
    except ImportError as error:
        assert f"tonga-optax[{extra}]" in str(error)  # noqa: PT017
    else:
        raise AssertionError(f"the {extra} extra should be missing")
print("the bare install works")
