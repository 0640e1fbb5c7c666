"""The last stage of t-SNE: the gradient descent."""

import optax
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from tsne_init._affinity.affinities import Affinities
from tsne_init._descent.result import TSNEResult
from tsne_init._descent.settings import Method
from tsne_init._run.driver import Descent
from tsne_init._run.options import CHECK_EVERY, Callback, Options, get_or_default
from tsne_init._util import inputs
from tsne_init._util.progress import DESCENT_WEIGHT, open_bar


def descend(
    p: Affinities,
    y0: ArrayLike | TSNEResult,
    *,
    max_iter: int | None = None,
    learning_rate: float | str | None = None,
    early_exaggeration: float | None = None,
    exaggeration_iter: int | None = None,
    late_exaggeration: float | None = None,
    dof: float | None = None,
    alpha: float | None = None,
    method: Method | None = None,
    fixed: ArrayLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    callback: Callback | None = None,
    check_every: int = CHECK_EVERY,
    record_every: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> TSNEResult:
    """Minimizes KL(P ‖ Q) from an initialization, or resumes the run of an earlier result.

    For the arguments from `learning_rate` to `fixed`, None selects the earlier result's value, or
    else the default of `tsne`.

    Args:
      p: The affinity matrix P, from `affinities` or a constructor of `Affinities`.
      y0: An array (n_samples, n_components), or a `TSNEResult`, which is resumed as if its run had
        not been interrupted.
      max_iter: The iteration at which to stop, including those of an earlier result. None is as
        for `tsne`; a finished run continues only if P or an option has changed.
      learning_rate: As for `tsne`.
      early_exaggeration: As for `tsne`.
      exaggeration_iter: As for `tsne`.
      late_exaggeration: As for `tsne`.
      dof: As for `tsne`.
      alpha: As for `tsne`.
      method: "exact" for all pairs and all edges of P at every step, "fft" for a repulsion
        interpolated on a grid, or "auto".
      fixed: A boolean mask (n_samples,) of the samples that keep their positions. They still
        attract and repel the others.
      optimizer: As for `tsne`. A result does not store it, so pass it again to resume.
      callback: As for `tsne`.
      check_every: As for `tsne`.
      record_every: As for `tsne`.
      mesh: As for `tsne`.
      progress: As for `tsne`.

    Returns:
      The embedding, with everything needed to resume the run.
    """
    if not isinstance(p, Affinities):
        raise TypeError(
            f"p must be an Affinities, got {type(p).__name__}. Use affinities(), or a constructor "
            "of Affinities"
        )
    y = inputs.as_embedding(y0, p.n, None, "y0")
    mask = None if fixed is None else inputs.as_mask(fixed, p.n, "fixed")
    inherited = y0.settings if isinstance(y0, TSNEResult) else Options()
    if dof is None and alpha is None:
        dof, alpha = inherited.dof, inherited.alpha
    options = Options(
        n_components=y.shape[1],
        max_iter=max_iter,
        learning_rate=get_or_default(learning_rate, inherited.learning_rate),
        early_exaggeration=get_or_default(early_exaggeration, inherited.early_exaggeration),
        exaggeration_iter=get_or_default(exaggeration_iter, inherited.exaggeration_iter),
        late_exaggeration=get_or_default(late_exaggeration, inherited.late_exaggeration),
        dof=get_or_default(dof, 1.0),
        alpha=alpha,
        method=get_or_default(method, inherited.method),
        optimizer=optimizer,
        callback=callback,
        check_every=check_every,
        record_every=record_every,
        mesh=mesh,
    )
    with open_bar(DESCENT_WEIGHT, progress):
        descent = Descent(p, options)
        return descent.resume(y0, mask) if isinstance(y0, TSNEResult) else descent.start(y, mask)
