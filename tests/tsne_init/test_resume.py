"""Saving a result, and resuming its run."""

import json

import numpy as np
import pytest

import tsne_init
from tests.support import assert_reproducible, make_blobs
from tsne_init import TSNEResult, descend, init, tsne

pytestmark = pytest.mark.optimized

X = make_blobs(300)[0]
P = tsne_init.affinities(X)
Y0 = init.pca(None, X, P, 2)


@pytest.mark.parametrize("method", ["auto", "exact", "fft"])
def test_saved_run_resumes_bit_for_bit(method, tmp_path):
    x = make_blobs(1250)[0] if method == "auto" else X  # pruned, and reuses its repulsion
    options = {"method": method, "early_exaggeration": np.float32(6)}
    uninterrupted = tsne(x, max_iter=200, **options)
    tsne(x, max_iter=67, **options).save(tmp_path / "run.npz")
    loaded = TSNEResult.load(tmp_path / "run.npz")
    resumed = descend(loaded.affinities, loaded, max_iter=200)
    assert_reproducible(resumed.embedding, uninterrupted.embedding)
    assert list(resumed.kl_history) == [67, *uninterrupted.kl_history]
    assert_reproducible(
        list(resumed.kl_history.values())[1:], list(uninterrupted.kl_history.values())
    )
    assert (loaded.plan, loaded.recall) == (uninterrupted.plan, 1)
    with pytest.raises(ValueError, match="n_iter=67"):
        descend(loaded.affinities, loaded, max_iter=50)


def test_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    result = descend(P, Y0, max_iter=1)
    result.save(tmp_path / "run")

    def interrupt_write(file, **_):
        file.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "savez", interrupt_write)
    with pytest.raises(KeyboardInterrupt):
        result.save(tmp_path / "run")
    np.testing.assert_array_equal(TSNEResult.load(tmp_path / "run").embedding, result.embedding)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_damaged_and_newer_files_raise(tmp_path):
    path = tmp_path / "run.npz"
    descend(P, Y0, max_iter=1).save(path)
    contents = path.read_bytes()
    for damaged in (b"", b"text", contents[:5000], contents[:9000] + b"\x7f" * 4 + contents[9004:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            TSNEResult.load(path)
    np.savez(path, description=json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        TSNEResult.load(path)


def test_finished_run_resumes_after_an_option_changes():
    finished = descend(P, Y0)
    tighter = descend(P, finished, late_exaggeration=4)
    assert tighter.converged
    assert (
        tighter.embedding[::5].std(0).max() < 0.5 * finished.embedding[::5].std(0).max()
    )  # within one cluster


def test_finished_run_resumes_on_another_p_and_takes_its_metric():
    finished, cosine_p = tsne(X), tsne_init.affinities(X, metric="cosine")
    assert descend(P, finished).n_iter == finished.n_iter
    later = descend(cosine_p, finished)
    assert later.source["metric"] == "cosine"
    assert later.kl_divergence < 0.9 * tsne_init.kl_divergence(cosine_p, finished.embedding)
    np.testing.assert_array_equal(tsne(X, init=later, max_iter=0), later.embedding)


def test_overwriting_a_file_keeps_its_permissions(tmp_path):
    (tmp_path / "run").touch(0o600)
    descend(P, Y0, max_iter=1).save(tmp_path / "run")
    assert (tmp_path / "run").stat().st_mode & 0o777 == 0o600
