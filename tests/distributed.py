"""The checks that test_distributed.py runs in processes of their own."""

import sys
from unittest import mock

import jax
import numpy as np
import optax
from jax.sharding import AxisType
from scipy.spatial import KDTree

import tsne_init
from tests.support import compute_relative_error, make_blobs, sample_normal
from tests.tonga_optax import sharding_checks
from tsne_init._affinity import on_devices as device_affinities
from tsne_init._multilevel import hierarchy
from tsne_init._search import device_index, on_devices
from tsne_init.metrics import neighbor_preservation


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((jax.device_count(),), ("x",), (axis_type,))


def check_tsne(methods):
    mesh, step = make_mesh(AxisType.Explicit), optax.sgd(1e3)
    for method in methods:
        x = make_blobs(1203 if method == "fft" else 403)[0]  # the larger P is pruned and renumbered
        alone, split = (tsne_init.affinities(x, method=method, mesh=m) for m in (None, mesh))
        assert compute_relative_error(split.to_scipy().toarray(), alone.to_scipy().toarray()) < 1e-3
        y = sample_normal(len(x), 2)
        options = {"optimizer": step, "max_iter": 1, "method": method}
        one, many = (tsne_init.descend(alone, y, mesh=m, **options) for m in (None, mesh))
        assert compute_relative_error(many.embedding - y, one.embedding - y) < 1e-4
        assert abs(many.kl_divergence - one.kl_divergence) < 1e-4
    kept = [
        neighbor_preservation(x, tsne_init.tsne(x, method=method, mesh=m).embedding)
        for m in (None, mesh)
    ]
    assert abs(kept[0] - kept[1]) < 0.02


def check_far_clusters():
    """Products cancel, so the search sums differences. The user's own mesh may be set."""
    x = make_blobs(203)[0] + 1e4 * (np.arange(203) % 2)[:, None]
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
        split = tsne_init.tsne(x, mesh=mesh, max_iter=1).affinities.to_scipy()
    assert (
        compute_relative_error(split.toarray(), tsne_init.affinities(x).to_scipy().toarray()) < 0.01
    )


def check_approximate_search():
    """Each device searches a part of the query blocks, and builds its own rows of P."""
    x = sample_normal(1203, 3)
    expected = tsne_init.affinities(x, 4).to_scipy().toarray()
    with (
        mock.patch.object(on_devices, "MAX_EXACT_POINTS", 1000),
        mock.patch.multiple(device_index, ROUND_SIZE=25, QUERY_BLOCK_SIZE=8, BLOCK_ENTRIES=2**16),
    ):
        p = tsne_init.affinities(x, 4, mesh=make_mesh())
    actual = p.to_scipy().toarray()
    assert 0.97 <= p.recall < 1
    assert np.minimum(actual, expected).sum() > 0.97
    np.testing.assert_allclose(actual, actual.T, rtol=1e-6)


def check_sharded_initialization():
    """On accelerators, the multilevel initialization and a warm start use the shards of P."""
    x, labels = make_blobs(1003)
    options = {"method": "fft", "mesh": make_mesh(AxisType.Explicit), "max_iter": 1}
    with (
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        mock.patch.object(device_affinities, "MIN_RESIDENT_SAMPLES", 0),
        mock.patch.object(hierarchy.on_devices, "MAX_GROUP_COUNT", 100),
        mock.patch.object(hierarchy, "get_pruned_graph", None),  # the host's version
        jax.set_mesh(options["mesh"]),
    ):
        results = tsne_init.embed_sequence([x, x], **options)
    for result in results:
        nearest = KDTree(result.embedding).query(result.embedding, [2])[1][:, 0]
        assert (labels[nearest] == labels).mean() > 0.99


if __name__ == "__main__":
    if sys.argv[1] == "optimizers":
        sharding_checks.check_on_devices(make_mesh(), make_mesh(AxisType.Explicit))
    elif sys.argv[1] == "tsne":
        check_tsne(["exact", "auto", "fft"])
        check_far_clusters()
        check_approximate_search()
        check_sharded_initialization()
    else:
        jax.distributed.initialize(f"127.0.0.1:{sys.argv[2]}", 2, int(sys.argv[3]))
        sharding_checks.check_across_processes(make_mesh(), make_mesh(AxisType.Explicit))
        check_tsne(["fft"])
