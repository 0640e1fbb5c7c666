"""Shortens a first call, by overlapping its compilations with the neighbor search."""

import contextlib
import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from tsne_init._affinity import dimension, on_devices
from tsne_init._affinity.affinities import CHUNK, Affinities
from tsne_init._affinity.perplexity import count_neighbors
from tsne_init._descent import plan
from tsne_init._descent.engine import RESERVED_CHUNKS_PER_ROW, Engine
from tsne_init._descent.state import DescentState
from tsne_init._multilevel import on_devices as device_hierarchy
from tsne_init._multilevel.hierarchy import SELF_LOOP_WEIGHT
from tsne_init._run.affinities import MAX_EDGE_COUNT
from tsne_init._run.options import Options, resolve_options
from tsne_init._search.space import FAST_METRICS
from tsne_init._util import inputs
from tsne_init._util.inputs import Matrix


@contextlib.contextmanager
def precompile_programs(x: Matrix | None, options: Options) -> Iterator[None]:
    """Compiles the later stages on other threads, while the neighbors of `x` are searched."""
    with ThreadPoolExecutor() as executor:
        if x is not None and options.mesh is None and options.method != "exact":
            for lowered in _lower_programs(x, options):
                executor.submit(lowered.compile)
        yield


def _lower_programs(x: Matrix, options: Options) -> Iterator[jax.stages.Lowered]:
    """Yields the programs for a P of the typical capacity, the slowest to compile first."""
    n_samples, on_cpu = x.shape[0], jax.default_backend() == "cpu"
    if on_cpu and n_samples <= plan.COARSENING_THRESHOLD:  # the search is over too soon
        return
    if not on_cpu and not (options.metric in FAST_METRICS and isinstance(x, np.ndarray)):
        return
    perplexities = inputs.as_perplexities(options.perplexity, n_samples)
    k = count_neighbors(perplexities, n_samples - 1)
    if n_samples * k > MAX_EDGE_COUNT:
        return
    chunk = np.zeros((1, CHUNK), np.int32)
    empty_p = Affinities(n_samples, chunk.astype(np.float32), chunk, chunk[:, 0])
    resolved = resolve_options(options, empty_p)
    y = np.zeros((n_samples, options.n_components), np.float32)

    def create_engine(p: Affinities) -> Engine:
        unpruned_plan = dataclasses.replace(resolved.plan, kept_mass=1.0, renumbers=False)
        engine = Engine(p, unpruned_plan, options.kernel, options.optimizer, None)
        engine.load_state(DescentState.create(y, options.optimizer), 0, resolved.schedule, None)
        return engine

    if on_cpu:  # the engine reserves a capacity that suffices for most data
        if k <= CHUNK * RESERVED_CHUNKS_PER_ROW:
            yield create_engine(empty_p).lower_loop()
        return
    padded_size = plan.compute_padded_size(n_samples)
    capacity = on_devices.get_typical_capacity(padded_size, k)
    abstract_p = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct((capacity, *array.shape[1:]), array.dtype), empty_p
    )
    engine = create_engine(abstract_p) if resolved.plan.rows == padded_size else None
    if engine:
        yield engine.lower_loop()
    indices, values = (jax.ShapeDtypeStruct((n_samples, k), t) for t in (np.int32, np.float32))
    yield (matching := on_devices.match_edges.lower(indices, values, n_samples, perplexities, None))
    yield on_devices.fill_chunks.lower(indices, *matching.out_info, capacity, None)
    if n_samples >= on_devices.MIN_RESIDENT_SAMPLES:
        p = dataclasses.replace(abstract_p, recall=np.float32(1))
        yield device_hierarchy.merge_groups.lower(p, device_hierarchy.MAX_GROUP_COUNT)
        yield device_hierarchy.diffuse_positions.lower(p, y, SELF_LOOP_WEIGHT, 1)
        yield dimension.gather_rows_on_device.lower(p, np.zeros(dimension.SAMPLE_SIZE, np.int32))
    if engine:
        yield engine.lower_kl()
