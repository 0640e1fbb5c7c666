"""The descent with an Optax optimizer."""

import numpy as np
import optax
import pytest

import tonga_optax
import tsne_init
from tests.support import assert_reproducible, compute_relative_error, make_blobs, sample_normal
from tsne_init import TSNEResult, descend, init

pytestmark = pytest.mark.optimized

X = make_blobs(300)[0]
P = tsne_init.affinities(X)
Y0 = init.pca(None, X, P, 2)


DECAYING_RATE = optax.linear_schedule(0.5, 0, 1000)
OPTIMIZERS = {
    "adam": optax.adam(0.5),
    "tonga": tonga_optax.tonga(DECAYING_RATE, weight_decay=0.0),
    "tied_tonga": tonga_optax.tied_tonga(DECAYING_RATE, weight_decay=0.0),
    "keys and bfloat16": optax.chain(
        optax.add_noise(1e-14, 0.5, key=0), optax.adam(0.5, mu_dtype="bfloat16")
    ),
    "delta_bar_delta": tsne_init.delta_bar_delta(50),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_custom_optimizer_descends_and_resumes_from_a_file(optimizer, tmp_path):
    uninterrupted = descend(P, Y0, optimizer=optimizer)
    assert uninterrupted.kl_divergence < 1.2 * descend(P, Y0).kl_divergence
    descend(P, Y0, optimizer=optimizer, max_iter=131).save(tmp_path / "run")
    loaded = TSNEResult.load(tmp_path / "run")
    assert_reproducible(descend(P, loaded, optimizer=optimizer).embedding, uninterrupted.embedding)
    with pytest.raises(ValueError, match="another optimizer"):
        descend(P, loaded)


def test_results_and_custom_optimizers_see_the_input_order():
    p = tsne_init.affinities(make_blobs(1250)[0])  # large enough to be pruned and permuted
    y0, is_updated = 5 * sample_normal(1250, 2).astype(np.float32), np.arange(1250)[:, None] % 3 > 0
    masked = optax.stateless(lambda gradient, _: -80 * is_updated * gradient)
    step = descend(p, y0, optimizer=masked, max_iter=1).embedding - y0
    classic = descend(p, y0, learning_rate=80 / 1.2, max_iter=1).embedding - y0
    assert compute_relative_error(step, is_updated * classic) < 1e-3


@pytest.mark.parametrize("method", ["auto", "fft"])
def test_line_search_decreases_the_kl_at_every_step(method):
    options = {"method": method, "exaggeration_iter": 0, "max_iter": 10, "check_every": 1}
    result = descend(P, 1e4 * Y0, optimizer=optax.lbfgs(), **options)
    kls = list(result.kl_history.values())
    assert (np.diff(kls) < 1e-3).all()
    assert kls[-1] < 0.7 * kls[0]
