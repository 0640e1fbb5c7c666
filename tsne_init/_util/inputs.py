"""Validates arguments and converts them to canonical types."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from tsne_init._util import tables

type Array = Any  # a NumPy or JAX array; their types have no useful supertype
type Matrix = Any  # a float ndarray or a SciPy CSR array
type Data = ArrayLike | sparse.sparray | sparse.spmatrix  # unvalidated input, including tables

MAX_DENSE_SAMPLES = 20_000
MAX_COORDINATE = 1e15  # squared distances must be finite in float32


def as_matrix(x: Any, name: str = "x", min_rows: int = 2) -> Matrix:
    """Returns `x` as a finite 2-D float ndarray or CSR array. `x` is never modified."""
    if hasattr(x, "obsm"):
        raise TypeError(
            f"{name} must be a matrix, got an AnnData: call tsne_init.tl.tsne(adata), or pass "
            "adata.obsm['X_pca']"
        )
    if np.ma.isMaskedArray(x) and np.ma.is_masked(x):
        x = np.ma.filled(x.astype(float), np.nan)
    x = x if sparse.issparse(x) else tables.read_numbers(x, name)
    if x.ndim != 2:
        raise ValueError(f"{name} must be 2-D, (n_samples, n_features), got shape {x.shape}")
    if x.shape[0] < min_rows or x.shape[1] < 1:
        raise ValueError(
            f"{name} must have at least {min_rows} rows and 1 column, got shape {x.shape}"
        )
    if x.dtype.kind == "c":
        raise TypeError(
            f"{name} must be real, got dtype {x.dtype}: split it into real and imaginary columns"
        )
    if sparse.issparse(x):
        x = sparse.csr_array(x.astype(np.float64))
        x.sum_duplicates()
    else:
        x = np.ascontiguousarray(x, np.float32 if np.can_cast(x.dtype, np.float32) else np.float64)
    _check_finite(x, name)
    return x


def as_embedding(y: Data, n_samples: int, n_components: int | None, name: str) -> np.ndarray:
    """Returns `y` as a dense, finite array (n_samples, n_components); None allows any width."""
    y = as_matrix(y, name) if np.ndim(y) == 2 else np.asarray(y)
    if y.ndim != 2 or y.shape != (n_samples, n_components or y.shape[1]):
        raise ValueError(
            f"{name} must have shape ({n_samples}, {n_components or 'n_components'}), got {y.shape}"
        )
    if (magnitude := abs(y).max()) > MAX_COORDINATE:
        raise ValueError(
            f"{name} must have coordinates of at most {MAX_COORDINATE:g}, got {magnitude:.3g}: "
            "scale it with init.rescale"
        )
    return to_dense(y)


def as_mask(mask: ArrayLike, n_samples: int, name: str) -> np.ndarray:
    mask = np.array(mask)
    if mask.dtype != bool or mask.shape != (n_samples,):
        raise ValueError(
            f"{name} must be True or False for each of the {n_samples} rows, got shape "
            f"{mask.shape} and dtype {mask.dtype}. For indices, pass "
            f"np.isin(np.arange({n_samples}), indices)"
        )
    return mask


def to_dense(x: Matrix) -> np.ndarray:
    return x.toarray() if sparse.issparse(x) else x


def check_pairwise(x: Matrix, name: str, column_count: int | None = None) -> None:
    """Checks that distances or affinities are non-negative, and square or `column_count` wide."""
    if x.shape[1] != (column_count or x.shape[0]):
        expected = f"have {column_count} columns" if column_count else "be square"
        raise ValueError(f"precomputed {name} must {expected}, got shape {x.shape}")
    if (minimum := x.min()) < 0:
        row, column = np.unravel_index(x.argmin(), x.shape)
        raise ValueError(
            f"precomputed {name} must be non-negative, got {minimum:.3g} at [{row}, {column}]"
        )


def check_dense_fits(n_samples: int) -> None:
    if n_samples > MAX_DENSE_SAMPLES:
        raise ValueError(
            f'method="exact" requires n_samples <= {MAX_DENSE_SAMPLES:,}, got {n_samples:,}, which '
            f'would take {16 * n_samples**2 / 1e9:,.0f} GB of memory. Use method="auto"'
        )


def as_perplexities(perplexity: ArrayLike, n_samples: int) -> tuple[float, ...]:
    values = np.ravel(perplexity)
    is_numeric = values.size and values.dtype.kind in "iuf"
    if not (is_numeric and np.all((values > 0) & (values < n_samples))):
        raise ValueError(
            f"perplexity must be above 0 and less than n_samples = {n_samples}, got {perplexity!r}"
        )
    return tuple(map(float, values))


def is_prng_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def check_integer(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def check_positive(name: str, value: Any) -> None:
    is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    if not (is_number and 0 < value < math.inf):
        raise ValueError(f"{name} must be a finite number above 0, got {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def _check_finite(x: Matrix, name: str) -> None:
    is_finite = np.isfinite(x.data if sparse.issparse(x) else x)
    if is_finite.all():
        return
    index = int(is_finite.argmin())
    if sparse.issparse(x):
        row, column = int(np.searchsorted(x.indptr, index, "right")) - 1, x.indices[index]
    else:
        row, column = divmod(index, x.shape[1])
    raise ValueError(f"{name} contains NaN or infinity, first at row {row}, column {column}")
