"""The subprocess of the t-SNE benchmark: times the fits of one package."""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import numpy as np

type FitFn = Callable[[np.ndarray], Any]


def _load_tsne_init(**options: Any) -> FitFn:
    import tsne_init

    return lambda x: tsne_init.tsne(x, progress=False, **options)


def _load_open_tsne(n_components: int = 2, init: str = "pca") -> FitFn:
    from openTSNE import TSNE

    return TSNE(
        n_components,
        initialization={"laplacian": "spectral"}.get(init, init),
        negative_gradient_method="bh" if n_components > 2 else "auto",
        n_jobs=-1,
        random_state=0,
    ).fit


def _load_sklearn() -> FitFn:
    from sklearn.manifold import TSNE

    def fit(x: Any) -> np.ndarray:
        init = "pca" if isinstance(x, np.ndarray) else "random"  # its PCA rejects sparse input
        return TSNE(init=init, n_jobs=-1, random_state=0).fit_transform(x)

    return fit


def _load_intelex() -> FitFn:
    from sklearnex.manifold import TSNE

    return TSNE(n_jobs=-1, random_state=0).fit_transform


def _load_manifolds(approx: str) -> FitFn:
    from manifolds_rs import TSNE

    return TSNE(approx=approx, n_epochs=750).fit_transform


def _load_h2pack() -> FitFn:
    import faiss  # noqa: F401  (imported here to keep the import out of the timing)
    from tsne_h2pack import TSNE

    return TSNE(knn_method="faiss", max_iter=750, n_jobs=-1, random_state=0).fit_transform


PACKAGES: dict[str, Callable[..., FitFn]] = {
    "tsne_init": _load_tsne_init,
    "openTSNE": _load_open_tsne,
    "scikit-learn": _load_sklearn,
    "scikit-learn-intelex": _load_intelex,
    "manifolds-rs-fft": lambda: _load_manifolds("fft_3k"),
    "manifolds-rs-qd": lambda: _load_manifolds("qd"),
    "tsne-h2pack": _load_h2pack,
}


def read_peak_gigabytes() -> float:
    """Reads the peak RSS from /proc: `getrusage` would include the parent process's peak."""
    status_path = Path("/proc/self/status")
    match = status_path.exists() and re.search(r"VmHWM:\s*(\d+)", status_path.read_text())
    return int(match[1]) * 1024 / 1e9 if match else float("nan")


def main(package: str, options: str, call_count: str, input_path: str, output_path: str) -> None:
    x, fit, seconds = joblib.load(input_path), PACKAGES[package](**json.loads(options)), []
    for _ in range(int(call_count)):
        start_time = time.perf_counter()
        result = fit(x)
        embedding = np.array(getattr(result, "embedding", result))
        seconds.append(time.perf_counter() - start_time)
    iteration_count = getattr(result, "n_iter", 1000 if package.startswith("scikit") else 750)
    np.savez(
        output_path,
        embedding=embedding,
        seconds=seconds,
        iteration_count=iteration_count,
        peak_gigabytes=read_peak_gigabytes(),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
