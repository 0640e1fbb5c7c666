"""Counterparts of `scanpy.tl.tsne` and `scanpy.tl.ingest`. Neither function requires scanpy."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import optax
from jax.sharding import Mesh

from tsne_init._anndata import conventions, neighbor_graph, projection
from tsne_init._anndata.conventions import Accessor, SeedLike
from tsne_init._anndata.labels import transfer_labels
from tsne_init._anndata.representation import Representation, choose_representation, read_matrix
from tsne_init._descent.result import TSNEResult
from tsne_init._descent.settings import Method
from tsne_init._mapping.placer import Placer
from tsne_init._run import pipeline
from tsne_init._run.options import CHECK_EVERY, Callback, Init, Options
from tsne_init._search.space import Metric
from tsne_init._util import inputs, parallel
from tsne_init.init import STARTS, rescale

if TYPE_CHECKING:
    from anndata import AnnData

__all__ = ["ingest", "tsne"]


def tsne(
    adata: "AnnData",
    n_pcs: int | None = None,
    *,
    n_components: int = 2,
    use: Accessor | None = None,
    neighbors_key: str | None = None,
    perplexity: float | Sequence[float] | None = None,
    metric: Metric = "euclidean",
    metric_params: dict[str, Any] | None = None,
    init: Init = "auto",
    method: Method = "auto",
    learning_rate: float | str = "auto",
    max_iter: int | None = None,
    early_exaggeration: float | None = None,
    exaggeration_iter: int | None = None,
    late_exaggeration: float = 1.0,
    dof: float = 1.0,
    alpha: float | None = None,
    restarts: int = 1,
    optimizer: optax.GradientTransformation | None = None,
    callback: Callback | None = None,
    check_every: int = CHECK_EVERY,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    random_state: int | np.random.RandomState | None = 0,
    rng: SeedLike | None = None,
    use_fast_tsne: bool = False,
    n_jobs: int | None = None,
    out: Accessor | bool = False,
    key_added: str | None = None,
    copy: bool = False,
    use_rep: str | None = None,
) -> "AnnData | np.ndarray | None":
    """Embeds the cells, with the arguments and the output keys of `scanpy.tl.tsne`.

    It writes the embedding to `adata.obsm["X_tsne"]`, and to `adata.uns["tsne"]` the "params",
    "kl_divergence", "n_iter" and "converged" of the run.

    Args:
      adata: The cells.
      n_pcs: The number of leading columns of an `obsm` representation; 0 selects `adata.X`.
      n_components: The number of dimensions of the embedding.
      use: The representation: "X", "layers.<key>", "obsm.<key>", or such an accessor of
        `anndata.acc`. None is the graph's representation with `neighbors_key`. Otherwise it is
        `adata.X` for up to `scanpy.settings.N_PCS` genes, or else the stored PCA, or else a PCA of
        the highly variable genes, which is not stored.
      neighbors_key: Reuses the graph that `scanpy.pp.neighbors` stored under this key, usually
        "neighbors". None searches for neighbors in the representation.
      perplexity: One value or several. None is 30, or a third of a graph's neighbor count.
      metric: As for `tsne_init.tsne`; ignored with `neighbors_key`.
      metric_params: As for `tsne_init.tsne`.
      init: As for `tsne_init.tsne`, or a key of `adata.obsm`, whose first columns are rescaled.
      method: As for `tsne_init.tsne`.
      learning_rate: As for `tsne_init.tsne`.
      max_iter: As for `tsne_init.tsne`.
      early_exaggeration: As for `tsne_init.tsne`.
      exaggeration_iter: As for `tsne_init.tsne`.
      late_exaggeration: As for `tsne_init.tsne`.
      dof: As for `tsne_init.tsne`.
      alpha: As for `tsne_init.tsne`.
      restarts: As for `tsne_init.tsne`.
      optimizer: As for `tsne_init.tsne`.
      callback: As for `tsne_init.tsne`.
      check_every: As for `tsne_init.tsne`.
      mesh: As for `tsne_init.tsne`.
      progress: As for `tsne_init.tsne`. None also shows a bar at scanpy's verbosity "debug".
      random_state: The seed; None draws one from NumPy's global generator.
      rng: Any argument of `np.random.default_rng`. It overrides `random_state`.
      use_fast_tsne: Ignored.
      n_jobs: The maximum number of threads for the neighbor search and P. None is
        `scanpy.settings.n_jobs` if scanpy has been imported, and otherwise all cores.
      out: True returns the embedding and writes nothing. "obsm.<key>", or such an accessor, writes
        to that key of `obsm` and `uns`. False uses the keys of `scanpy.settings.preset`.
      key_added: The older form of `out="obsm.<key>"`.
      copy: Whether to write to a copy of `adata`.
      use_rep: The older form of `use`: "X", or a key of `adata.obsm`.

    Returns:
      The embedding for `out=True`, the copy for `copy=True`, and otherwise None.
    """
    conventions.check_anndata(adata, "adata")
    if copy and out is True:
        raise ValueError("copy=True cannot be combined with out=True, which writes nothing")
    key, settings = conventions.resolve_output_key(out, key_added), conventions.get_settings()
    n_jobs = settings.n_jobs if n_jobs is None else n_jobs
    options = Options(
        n_components=n_components,
        perplexity=Options.perplexity if perplexity is None else perplexity,
        init=_resolve_init(adata, init, n_components),
        metric=metric,
        metric_params=metric_params,
        method=method,
        learning_rate=learning_rate,
        max_iter=max_iter,
        early_exaggeration=early_exaggeration,
        exaggeration_iter=exaggeration_iter,
        late_exaggeration=late_exaggeration,
        dof=dof,
        alpha=alpha,
        restarts=restarts,
        optimizer=optimizer,
        seed=conventions.make_seed(random_state if rng is None else rng),
        callback=callback,
        check_every=check_every,
        mesh=mesh,
        progress=True if progress is None and settings.is_verbose else progress,
    )
    graph_params = {} if neighbors_key is None else conventions.read_params(adata, neighbors_key)
    representation = choose_representation(adata, use, use_rep, n_pcs, graph_params)
    with parallel.limit_threads(n_jobs):
        graph = None if neighbors_key is None else neighbor_graph.read_graph(adata, neighbors_key)
        x, p = read_matrix(adata, representation), None
        if graph is not None:
            p = neighbor_graph.build_graph_affinities(graph, x, graph_params, perplexity)
            metric, metric_params = graph_params.get("metric"), graph_params.get("metric_kwds")  # type: ignore[assignment]
        result = pipeline.run_tsne(x, p, options)
    if out is True:
        return result.embedding
    params = representation.to_params() | {
        "init": init if isinstance(init, str) or callable(init) else "array",
        "metric": metric,
        "metric_params": metric_params,
        "n_jobs": n_jobs,
        "neighbors_key": neighbors_key,
    }
    adata = adata.copy() if copy else adata
    adata.obsm[key or "X_tsne"] = result.embedding
    adata.uns[key or "tsne"] = _describe_run(result, options, params)
    return adata if copy else None


def ingest(
    adata: "AnnData",
    adata_ref: "AnnData",
    *,
    obs: str | Iterable[str] | None = None,
    key: str | None = None,
    use: Accessor | None = None,
    metric: Metric | None = None,
    extend: bool = True,
    n_jobs: int | None = None,
    progress: bool | None = None,
    inplace: bool = True,
) -> "AnnData | None":
    """Maps query cells into a reference's embedding, and transfers its labels.

    It writes `adata.obsm["X_tsne"]`, the columns `obs`, and `adata.obs["novelty"]` (see
    `Placement`). Genes are matched by name. If the reference was embedded from principal
    components, the query is projected on the reference's axes, and if those are stored, the
    projection is written to `adata.obsm["X_pca"]`. The reference is not modified.

    Args:
      adata: The query cells, preprocessed like the reference.
      adata_ref: The reference, after `tsne_init.tl.tsne` or `scanpy.tl.tsne`.
      obs: Columns of `adata_ref.obs` to transfer, by a weighted vote of each cell's neighbors.
      key: The key of the embedding in `obsm`. None is "X_tsne", or else "tsne".
      use: The representation, as for `tsne`. None is the one that the reference was embedded from.
        An `obsm` entry that is named here, and that the query has, is not projected again.
      metric: None is the metric that the reference was embedded with.
      extend: True optimizes the query cells jointly, as `Placer.extend` does, so that a new cell
        type forms its own cluster. False maps each cell independently, as `Placer.place` does,
        which is faster.
      n_jobs: As for `tsne`.
      progress: As for `tsne_init.tsne`.
      inplace: False writes to a copy of `adata`.

    Returns:
      The copy for `inplace=False`, and otherwise None.
    """
    conventions.check_anndata(adata, "adata")
    conventions.check_anndata(adata_ref, "adata_ref")
    key = key or (
        "tsne" if "tsne" in adata_ref.obsm and "X_tsne" not in adata_ref.obsm else "X_tsne"
    )
    if key not in adata_ref.obsm:
        raise ValueError(
            f"adata_ref.obsm must have the key {key!r}, got keys {list(adata_ref.obsm)}: run "
            "tsne_init.tl.tsne(adata_ref) first, or pass key="
        )
    columns = [obs] if isinstance(obs, str) else [] if obs is None else list(obs)
    for column in columns:
        inputs.check_choice("obs", column, adata_ref.obs.columns)
    params = conventions.read_params(
        adata_ref, key if key in adata_ref.uns else key.removeprefix("X_")
    )
    if metric is None and params.get("metric") == "callable":
        raise ValueError("adata_ref was embedded with a callable metric: pass it as metric=")
    representation = choose_representation(adata_ref, use, None, None, params)
    with parallel.limit_threads(conventions.get_settings().n_jobs if n_jobs is None else n_jobs):
        reference, query, query_obsm = projection.project_query(
            adata, adata_ref, representation, trust_query=use is not None
        )
        placer = Placer(
            reference,
            read_matrix(adata_ref, Representation("obsm", key), "adata_ref"),
            metric=metric or params.get("metric"),
            metric_params=None if metric else params.get("metric_params"),
            dof=params.get("dof"),
            alpha=params.get("alpha"),
        )
        placement = placer.place(query)
        positions = placement.positions
        if extend:
            positions = placer.extend(
                query,
                perplexity=params.get("perplexity"),
                late_exaggeration=params.get("late_exaggeration"),
                progress=progress,
            ).embedding[adata_ref.n_obs :]
    adata = adata if inplace else adata.copy()
    adata.obsm.update(query_obsm | {key: positions})
    adata.obs["novelty"] = placement.novelty
    for column in columns:
        adata.obs[column] = transfer_labels(
            adata_ref.obs[column], placement.neighbors, placement.weights
        )
        if (colors_key := f"{column}_colors") in adata_ref.uns:
            adata.uns[colors_key] = np.array(adata_ref.uns[colors_key])
    return None if inplace else adata


def _resolve_init(adata: "AnnData", init: Init, n_components: int) -> Init:
    if isinstance(init, str) and init not in STARTS and init in adata.obsm:
        return rescale(
            inputs.to_dense(read_matrix(adata, Representation("obsm", init)))[:, :n_components]
        )
    return init


def _describe_run(result: TSNEResult, options: Options, params: dict[str, Any]) -> dict[str, Any]:
    """Returns the entry of `uns`. As in scanpy, its "params" are named after arguments."""
    params = params | {
        "n_components": options.n_components,
        "perplexity": result.source["perplexity"],
        "method": options.method,
        "learning_rate": options.learning_rate,
        "max_iter": options.max_iter,
        "early_exaggeration": result.settings.early_exaggeration,
        "exaggeration_iter": options.exaggeration_iter,
        "late_exaggeration": options.late_exaggeration,
        "dof": options.dof,
        "alpha": options.alpha,
        "restarts": options.restarts,
        "random_state": options.seed,
    }
    return {
        "params": conventions.encode_params(params),
        "kl_divergence": result.kl_divergence,
        "n_iter": result.n_iter,
        "converged": bool(result.converged),
    }
