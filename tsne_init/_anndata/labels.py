"""Transfers cell annotations from a reference by a weighted vote of the neighbors."""

from typing import Any

import numpy as np
from scipy import sparse


def transfer_labels(labels: Any, neighbors: np.ndarray, weights: np.ndarray) -> Any:
    """Returns a `pd.Categorical` (n_query,) with the categories of the Series `labels`.

    `neighbors` and `weights` are (n_query, k). Unlabeled neighbors do not vote, and a cell without
    a labeled neighbor gets a missing label.
    """
    categorical = labels.astype("category").array
    codes = categorical.codes[neighbors].astype(np.intp)
    rows, columns = np.nonzero(codes >= 0)
    shape = (len(codes), max(len(categorical.categories), 1))
    votes = sparse.csr_array((weights[rows, columns], (rows, codes[rows, columns])), shape)
    winners = np.where(votes.sum(1) > 0, votes.argmax(1), -1)
    return categorical.from_codes(winners, dtype=categorical.dtype)
