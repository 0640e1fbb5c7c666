"""Complete runs: published figures and options."""

import inspect

import jax
import numpy as np
import optax
import pytest
from scipy.spatial import KDTree
from sklearn.datasets import load_digits, load_iris
from sklearn.manifold import TSNE as SklearnTSNE

import tsne_init
from tests.support import assert_reproducible, compute_relative_error, make_blobs, sample_normal
from tsne_init import Affinities, TSNEResult, descend, init, tsne
from tsne_init._run.options import Options, resolve_options
from tsne_init.metrics import neighbor_preservation

pytestmark = pytest.mark.optimized

X = make_blobs(300)[0]
P = tsne_init.affinities(X)
Y0 = init.pca(None, X, P, 2)


def compute_dense_gradient(p, y, exaggeration):
    offsets = y[:, None] - y
    w = 1 / (1 + np.square(offsets).sum(-1)) - np.eye(len(y))
    coefficients = (exaggeration * p.to_scipy().toarray() - w / w.sum()) * w
    return 4 * np.einsum("ij,ijd->id", coefficients, offsets)


def test_iris_matches_the_published_preservation():
    x = load_iris().data
    options = {"perplexity": 40, "learning_rate": 100, "max_iter": 1000, "exaggeration_iter": 0}
    y = tsne(x, init="spca", method="exact", **options).embedding
    assert neighbor_preservation(x, y, include_self=True) == pytest.approx(0.9090, abs=0.005)


def test_defaults_match_scikit_learn_in_quality():
    x = load_digits().data[:600]
    baseline = SklearnTSNE(random_state=0).fit(x)
    for method in ("auto", "fft"):
        result = tsne(x, method=method)
        preservations = [
            neighbor_preservation(x, y) for y in (result.embedding, baseline.embedding_)
        ]
        assert preservations[0] > preservations[1] - 0.01
        assert result.kl_divergence < 1.03 * baseline.kl_divergence_
        assert result.kl_divergence == pytest.approx(
            float(tsne_init.kl_divergence(result.affinities, result.embedding)), abs=2e-3
        )


def test_numeric_learning_rate_follows_the_classic_update_rule():
    y, velocity, gains = sample_normal(300, 2), 0, 1
    result = descend(P, y, learning_rate=30, early_exaggeration=4, exaggeration_iter=4, max_iter=8)
    for step in range(8):
        gradient = compute_dense_gradient(P, y, 4 if step < 4 else 1)
        gains = np.where(np.sign(gradient) != np.sign(velocity), gains + 0.2, gains * 0.8)
        velocity = 0.5 * velocity - 30 * gains * gradient
        y = y + velocity
    assert compute_relative_error(result.embedding, y) < 1e-3


@pytest.mark.parametrize(("switch", "first", "last"), [(0, 0, 0), (60, 10, 160), (250, 250, 250)])
def test_default_exaggeration_is_annealed(switch, first, last):
    schedule = resolve_options(Options(early_exaggeration=4, exaggeration_iter=switch), P).schedule
    factors = np.asarray(jax.vmap(schedule.get_exaggeration_and_rate)(np.arange(400))[0])
    assert (factors[:first] == 4).all()
    assert (np.diff([4, *factors[first:last], 1]) < 0).all()
    assert (factors[last:] == 1).all()


def test_callback_is_called_at_each_check_and_can_stop():
    iterations = []
    result = descend(
        P, Y0, check_every=30, callback=lambda r: iterations.append(r.n_iter) or r.n_iter >= 90
    )
    assert iterations == list(result.kl_history) == [30, 60, 90]


@pytest.mark.parametrize("name", ["pca", "random"])
def test_restarts_differ_and_the_best_is_returned(name):
    result = tsne(X, init=name, restarts=3)
    assert len(set(result.restart_kls)) == 3
    assert result.kl_divergence == min(result.restart_kls)
    assert_reproducible(result.restart_kls[0], tsne(X, init=name).kl_divergence)


def test_init_function_gets_its_arguments_and_is_not_rescaled():
    def take_first_columns(key, x, p, n_components):
        assert p.n == 300
        assert jax.random.normal(key).shape == ()
        return x[:, :n_components]

    np.testing.assert_array_equal(
        tsne(X, init=take_first_columns, max_iter=0).embedding, X[:, :2].astype("f4")
    )


def test_other_data_and_hyperparameters_share_the_compilation(caplog):
    with jax.log_compiles():
        tsne(X, dof=1.25, max_iter=1)  # no other test compiles this kernel
        assert caplog.text.count("Compiling jit(advance_on_grid)") == 1
        options = {"learning_rate": 70, "max_iter": 123, "early_exaggeration": 2, "seed": 5}
        tsne(sample_normal(311, 40), dof=1.25, init="random", late_exaggeration=2, **options)
    assert caplog.text.count("Compiling jit(advance_on_grid)") == 1


@pytest.mark.parametrize("method", ["auto", "fft"])
def test_accelerator_path_keeps_p_on_the_device_and_matches_the_cpu(method, monkeypatch):
    expected = tsne(X, method=method)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(Affinities, "to_scipy", None)
    result = tsne(X, method=method)
    assert (result.plan.search, result.plan.on_cpu) == ("devices", False)
    assert all(isinstance(leaf, jax.Array) for leaf in result.affinities.entries())
    assert result.kl_divergence == pytest.approx(expected.kl_divergence, rel=0.1)
    kl = tsne_init.kl_divergence(P, result.embedding)
    assert result.kl_divergence == pytest.approx(float(kl), abs=2e-3)


def test_padding_exerts_no_force():
    y = 5 * sample_normal(300, 2)
    for method in ("exact", "fft"):
        options = {"method": method, "learning_rate": 50.0, "max_iter": 3}
        padded = descend(P, y, **options)
        assert padded.plan.rows > 300
        assert (
            compute_relative_error(padded.embedding - y, tsne_init.minimize_kl(P, y, **options) - y)
            < 1e-3
        )
        kl = tsne_init.kl_divergence(P, padded.embedding)
        assert padded.kl_divergence == pytest.approx(float(kl), rel=1e-3)


def test_expanding_embedding_switches_to_a_larger_grid():
    y, expand = 5 * sample_normal(300, 2), optax.stateless(lambda _, y: 0.2 * y)
    result = descend(P, y, method="fft", optimizer=expand, max_iter=11)
    assert np.ptp(y) < result.plan.grids[0] < 0.4 * np.ptp(result.embedding)
    assert compute_relative_error(result.embedding, 1.2**11 * y) < 1e-5
    kl = tsne_init.kl_divergence(P, result.embedding)
    assert result.kl_divergence == pytest.approx(float(kl), abs=0.02)


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.5)])
def test_fixed_samples_keep_their_positions_and_attract_the_others(optimizer, tmp_path):
    x, labels = make_blobs(1300)
    is_old, p = np.arange(1300) % 13 > 0, tsne_init.affinities(x)
    y0 = sample_normal(1300, 2)
    y0[is_old] = tsne(x[is_old]).embedding
    descend(p, y0, fixed=is_old, optimizer=optimizer, max_iter=30).save(tmp_path / "run")
    y = descend(p, TSNEResult.load(tmp_path / "run"), optimizer=optimizer).embedding
    np.testing.assert_array_equal(y[is_old], y0[is_old])
    assert (labels[is_old][KDTree(y[is_old]).query(y[~is_old])[1]] == labels[~is_old]).mean() > 0.9
    with pytest.raises(ValueError, match="True or False"):
        descend(p, y0, fixed=np.flatnonzero(is_old))


def test_precomputed_affinities_combine_with_features():
    assert_reproducible(tsne(X, affinities=P, init="pca").embedding, tsne(X).embedding)
    with pytest.raises(ValueError, match="299 rows"):
        tsne(X[1:], affinities=P)


@pytest.mark.parametrize(
    ("function", "omitted"),
    [
        (tsne, set()),
        (tsne_init.embed_sequence, set()),
        (tsne_init.compare_inits, {"init"}),
        (tsne_init.TSNE, {"seed", "progress", "record_every"}),
    ],
)
def test_entry_points_name_every_option_with_its_default(function, omitted):
    parameters = inspect.signature(function).parameters
    expected = {name: value for name, value in vars(Options()).items() if name not in omitted}
    assert {name: parameters[name].default for name in expected} == expected
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())


def test_late_exaggeration_ends_at_a_minimum_of_the_exaggerated_objective():
    result = tsne(sample_normal(300, 2), late_exaggeration=2, max_iter=1000)
    p, y = result.affinities, result.embedding.astype(float)
    residual, *others = (np.linalg.norm(compute_dense_gradient(p, y, c)) for c in (2, 1.8, 2.2))
    assert residual < 0.2 * min(others)


def test_minimize_kl_runs_under_jit_and_vmap():
    minimize = jax.jit(
        jax.vmap(lambda rate: tsne_init.minimize_kl(P, Y0, learning_rate=rate, max_iter=5))
    )
    for rate, y in zip((5.0, 10.0), minimize(np.array([5.0, 10.0])), strict=True):
        assert (
            compute_relative_error(y, descend(P, Y0, learning_rate=rate, max_iter=5).embedding)
            < 1e-3
        )


@pytest.mark.parametrize("method", ["auto", "fft"])
def test_float64_mode_takes_the_steps_of_float32_mode(method):
    y0, options = sample_normal(300, 2), {"method": method, "max_iter": 5, "exaggeration_iter": 2}
    expected = descend(P, y0, **options)
    with jax.enable_x64(True):
        actual = descend(tsne_init.affinities(X), y0, **options)
        pure = np.asarray(tsne_init.minimize_kl(P, y0.astype(float), **options))
    assert (actual.embedding.dtype, pure.dtype) == (np.float32, np.float64)
    assert actual.kl_divergence == pytest.approx(expected.kl_divergence, rel=1e-4)
    for y in (actual.embedding, pure):
        assert compute_relative_error(y - y0, expected.embedding - y0) < 1e-3


@pytest.mark.parametrize(
    "options", [{"learning_rate": 1e12}, {"optimizer": optax.scale(np.nan), "method": "fft"}]
)
def test_divergence_raises(options):
    with pytest.raises(FloatingPointError, match="diverged"):
        tsne(X, **options)


def test_progress_bar_is_hidden_outside_a_terminal_by_default(capsys):
    tsne(X)
    assert capsys.readouterr() == ("", "")
    tsne(X, progress=True)
    assert "100%" in capsys.readouterr().err
