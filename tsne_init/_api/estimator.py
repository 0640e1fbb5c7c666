"""t-SNE as a scikit-learn estimator."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import optax
from jax.sharding import Mesh

from tsne_init._descent.result import TSNEResult
from tsne_init._io import archive, placer_format
from tsne_init._mapping.placer import Placer
from tsne_init._run import pipeline
from tsne_init._run.options import CHECK_EVERY, Callback, Init, Options, resolve_options
from tsne_init._search.space import Metric
from tsne_init._util import extras, inputs, parallel
from tsne_init._util.inputs import Data, Matrix

extras.import_optional("sklearn", "sklearn")

from sklearn.base import (  # noqa: E402
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils.validation import (  # noqa: E402
    check_is_fitted,
    check_random_state,
    validate_data,
)

# Defaults for the parameters that an older pickle lacks.
ADDED_PARAMETERS = {"alpha": None, "callback": None, "check_every": CHECK_EVERY, "mesh": None}


class TSNE(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """`tsne` with the interface of scikit-learn's `TSNE`, and with `transform`.

    Args:
      n_components: As for `tsne`.
      perplexity: As for `tsne`.
      early_exaggeration: As for `tsne`.
      learning_rate: As for `tsne`.
      max_iter: The maximum number of iterations. None is as for `tsne`.
      n_iter_without_progress: Stops once the KL divergence has not decreased for this many
        iterations.
      min_grad_norm: Accepted for compatibility, and ignored.
      metric: As for `tsne`.
      metric_params: As for `tsne`.
      init: As for `tsne`.
      verbose: Whether to show a progress bar.
      random_state: The seed. None draws one from NumPy's global generator.
      method: As for `tsne`, or "barnes_hut", which means "auto".
      angle: Accepted for compatibility, and ignored.
      n_jobs: The maximum number of threads for the neighbor search and P; None uses all cores.
        The descent runs on JAX's own threads.
      exaggeration_iter: As for `tsne`.
      late_exaggeration: As for `tsne`.
      dof: As for `tsne`.
      alpha: As for `tsne`.
      restarts: As for `tsne`.
      optimizer: As for `tsne`.
      callback: As for `tsne`.
      check_every: As for `tsne`.
      mesh: As for `tsne`.

    Attributes:
      embedding_: (n_samples, n_components).
      kl_divergence_: KL(P ‖ Q), for the unpruned P.
      n_iter_: The number of iterations done. scikit-learn gives the index of the last one.
      converged_: As `TSNEResult.converged`.
      learning_rate_: The learning rate during the early exaggeration. For "auto" it lacks
        scikit-learn's lower bound of 50, and it increases as the exaggeration is annealed.
      kl_history_: The KL divergence at each iteration where it was computed.
      restart_kls_: The final KL divergence of each restart.
    """

    __module__ = "tsne_init"  # so that pickles refer to the public name

    def __init__(
        self,
        n_components: int = 2,
        *,
        perplexity: float | Sequence[float] = 30.0,
        early_exaggeration: float | None = None,
        learning_rate: float | str = "auto",
        max_iter: int | None = None,
        n_iter_without_progress: int = 300,
        min_grad_norm: float = 1e-7,
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        init: Init = "auto",
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
        method: str = "auto",
        angle: float = 0.5,
        n_jobs: int | None = None,
        exaggeration_iter: int | None = None,
        late_exaggeration: float = 1.0,
        dof: float = 1.0,
        alpha: float | None = None,
        restarts: int = 1,
        optimizer: optax.GradientTransformation | None = None,
        callback: Callback | None = None,
        check_every: int = CHECK_EVERY,
        mesh: Mesh | None = None,
    ) -> None:
        self.n_components = n_components
        self.perplexity = perplexity
        self.early_exaggeration = early_exaggeration
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.n_iter_without_progress = n_iter_without_progress
        self.min_grad_norm = min_grad_norm
        self.metric = metric
        self.metric_params = metric_params
        self.init = init
        self.verbose = verbose
        self.random_state = random_state
        self.method = method
        self.angle = angle
        self.n_jobs = n_jobs
        self.exaggeration_iter = exaggeration_iter
        self.late_exaggeration = late_exaggeration
        self.dof = dof
        self.alpha = alpha
        self.restarts = restarts
        self.optimizer = optimizer
        self.callback = callback
        self.check_every = check_every
        self.mesh = mesh

    def fit(self, X: Data, y: object = None) -> Self:
        """Embeds X.

        Args:
          X: The data (n_samples, n_features), or distances for `metric="precomputed"`.
          y: Ignored.

        Returns:
          The fitted estimator.
        """
        inputs.check_integer("n_iter_without_progress", self.n_iter_without_progress, -1)
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        method: Any = "auto" if self.method == "barnes_hut" else self.method
        options = Options(
            n_components=self.n_components,
            perplexity=self.perplexity,
            init=self.init,
            metric=self.metric,
            metric_params=self.metric_params,
            learning_rate=self.learning_rate,
            max_iter=self.max_iter,
            early_exaggeration=self.early_exaggeration,
            exaggeration_iter=self.exaggeration_iter,
            late_exaggeration=self.late_exaggeration,
            dof=self.dof,
            alpha=self.alpha,
            restarts=self.restarts,
            optimizer=self.optimizer,
            check_every=self.check_every,
            mesh=self.mesh,
            method=method,
            seed=int(seed),
            callback=self._should_stop,
            progress=bool(self.verbose),
        )
        x = self._validate_input(X, reset=True)
        with parallel.limit_threads(self.n_jobs):
            result = pipeline.run_tsne(x, None, options)

        self.embedding_, self.kl_divergence_ = result.embedding, result.kl_divergence
        self.kl_history_, self.restart_kls_ = result.kl_history, result.restart_kls
        self.converged_ = result.converged
        self.n_iter_, self._n_features_out = result.n_iter, self.n_components
        resolved = resolve_options(
            options, result.affinities, is_preoptimized=result.settings.is_preoptimized
        )
        self.learning_rate_ = float(resolved.schedule.learning_rates[0])
        self._placer = Placer(None if self.metric == "precomputed" else x, result)
        return self

    def fit_transform(self, X: Data, y: object = None) -> np.ndarray:
        """Embeds X.

        Args:
          X: As for `fit`.
          y: Ignored.

        Returns:
          The embedding.
        """
        return self.fit(X).embedding_

    def transform(self, X: Data) -> np.ndarray:
        """Maps new samples into the fitted embedding, as `Placer` does.

        Args:
          X: New samples (n_new, n_features), or their distances to the fitted samples.

        Returns:
          Their positions (n_new, n_components).
        """
        check_is_fitted(self, "embedding_")
        with parallel.limit_threads(self.n_jobs):
            return self._placer.transform(self._validate_input(X, reset=False))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"format_version": placer_format.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("format_version", 1)) > placer_format.VERSION:
            raise archive.make_version_error("this pickle", version, placer_format.VERSION)
        super().__setstate__(ADDED_PARAMETERS | state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _validate_input(self, X: Data, *, reset: bool) -> Matrix:
        """Applies scikit-learn's checks, except for NaN, whose row and column `tsne` reports."""
        if hasattr(X, "columns") or np.ma.is_masked(X):  # it would convert text and masked values
            inputs.as_matrix(X, "X", min_rows=1)
        return validate_data(
            self,
            X,
            reset=reset,
            accept_sparse=True,
            ensure_all_finite=False,
            ensure_min_samples=1 + reset,
        )

    def _should_stop(self, result: TSNEResult) -> bool:
        if self.callback is not None and self.callback(result):
            return True
        history, switch = result.kl_history, result.settings.exaggeration_iter
        late_iterations = [t for t in history if t > switch]  # type: ignore[operator]
        best_iteration = min(late_iterations, key=history.__getitem__, default=result.n_iter)
        return result.n_iter - best_iteration > max(self.n_iter_without_progress, 0)
