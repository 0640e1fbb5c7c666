"""Public datasets by name, from a local directory or from a cached download.

docs/experiments.md credits each of them.
"""

import functools
import gzip
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pooch
import rdata
import sklearn.datasets
from PIL import Image

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
GITHUB_URL = "https://raw.githubusercontent.com/"
COIL_URL = "https://cave.cs.columbia.edu/old/databases/SLAM_coil-20_coil-100/coil-20/"
MNIST_MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


class Dataset(NamedTuple):
    """Samples `x` (n_samples, n_features), and integer labels `y` (n_samples,) or None."""

    x: np.ndarray
    y: np.ndarray | None


def load(name: str, data_dir: Path | None = None) -> Dataset:
    """Loads the dataset `name`, from `data_dir/NAME.npz` if that file exists."""
    if name not in LOADERS:
        raise ValueError(f"name must be one of {', '.join(LOADERS)}, got {name!r}")
    if data_dir is not None and (path := Path(data_dir, f"{name}.npz")).exists():
        with np.load(path) as archive:
            return Dataset(archive["x"], archive.get("y"))
    return LOADERS[name]()


def load_labeled(name: str, data_dir: Path | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Like `load`, but raises `ValueError` if the dataset has no labels."""
    x, y = load(name, data_dir)
    if y is None:
        raise ValueError(f"name must be a dataset with labels `y`, got {name!r}")
    return x, y


def shakespeare(data_dir: Path | None = None) -> str:
    """Loads Tiny Shakespeare, from `data_dir/shakespeare.txt` if that file exists."""
    if data_dir is None or not (path := Path(data_dir, "shakespeare.txt")).exists():
        url = f"{GITHUB_URL}karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
        path = _download_file(url, f"sha256:{SHAKESPEARE_SHA256}")
    return path.read_text(encoding="utf-8")


def _download_file(url: str, known_hash: str | None = None) -> Path:
    return Path(pooch.retrieve(url, known_hash, path=pooch.os_cache("tonga-optax")))


def _encode_labels(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]


def _load_mnist() -> Dataset:
    files = [
        gzip.decompress(_download_file(MNIST_URL + name, f"md5:{md5}").read_bytes())
        for name, md5 in MNIST_MD5.items()
    ]
    x = np.concatenate([np.frombuffer(file, np.uint8, offset=16) for file in files[:2]])
    y = np.concatenate([np.frombuffer(file, np.uint8, offset=8) for file in files[2:]])
    return Dataset(x.reshape(-1, 784), y.astype(np.int64))


def _load_openml(name: str) -> Dataset:
    x, y = sklearn.datasets.fetch_openml(name, version=1, return_X_y=True, as_frame=False)
    return Dataset(x.astype(np.uint8), _encode_labels(y))


def _sample_600_per_class(dataset: Dataset) -> Dataset:
    assert dataset.y is not None
    rng = np.random.default_rng(0)
    indices_by_class = [np.flatnonzero(dataset.y == label) for label in np.unique(dataset.y)]
    indices = np.concatenate([rng.permutation(members)[:600] for members in indices_by_class])
    return Dataset(dataset.x[indices], dataset.y[indices])


def _load_s1k() -> Dataset:
    table = rdata.read_rda(_download_file(f"{GITHUB_URL}jlmelville/sneer/master/data/s1k.rda"))[
        "s1k"
    ]
    return Dataset(
        table.iloc[:, :-1].to_numpy(np.float32), _encode_labels(table.iloc[:, -1].to_numpy())
    )


def _load_frey() -> Dataset:
    url = f"{GITHUB_URL}cran/RnavGraphImageData/master/data/frey.rda"
    return Dataset(np.asarray(rdata.read_rda(_download_file(url))["frey"], np.uint8).T, None)


def _load_olivetti() -> Dataset:
    x, y = sklearn.datasets.fetch_olivetti_faces(return_X_y=True)
    return Dataset(np.rint(x * 242).astype(np.uint8), y)  # scikit-learn divides by the maximum


def _load_coil20() -> Dataset:
    with zipfile.ZipFile(_download_file(f"{COIL_URL}coil-20-proc.zip")) as archive:
        matches = [re.search(r"obj(\d+)__(\d+)\.png$", name) for name in archive.namelist()]
        views = sorted((int(match[1]), int(match[2]), match.string) for match in matches if match)
        x = np.stack([np.array(Image.open(archive.open(name))).ravel() for _, _, name in views])
    return Dataset(x, np.array([object_id - 1 for object_id, _, _ in views]))


def _load_cells() -> Dataset:
    try:
        import scanpy
    except ImportError as error:
        raise ImportError('the cells dataset requires scanpy: pip install ".[cells]"') from error
    cells = scanpy.datasets.pbmc68k_reduced()
    return Dataset(np.asarray(cells.X), _encode_labels(cells.obs["bulk_labels"].to_numpy()))


LOADERS: dict[str, Callable[[], Dataset]] = {
    "iris": lambda: Dataset(*sklearn.datasets.load_iris(return_X_y=True)),
    "digits": lambda: Dataset(*sklearn.datasets.load_digits(return_X_y=True)),
    "mnist": _load_mnist,
    "mnist6k": lambda: _sample_600_per_class(_load_mnist()),
    "fashion6k": lambda: _sample_600_per_class(_load_openml("Fashion-MNIST")),
    "letter": functools.partial(_load_openml, "letter"),
    "s1k": _load_s1k,
    "olivetti": _load_olivetti,
    "frey": _load_frey,
    "coil20": _load_coil20,
    "cells": _load_cells,
}
