"""The dataset loaders, against an HTTP server on the loopback interface."""

import functools
import gzip
import hashlib
import http.server
import io
import threading
import zipfile

import numpy as np
import pandas as pd
import pytest
import rdata
from PIL import Image

from experiments import datasets, synthetic

PIXELS = np.random.default_rng(0).integers(256, size=(6, 784), dtype=np.uint8)


@pytest.fixture
def served_directory(tmp_path, monkeypatch):
    """Returns a directory that is served in place of every download URL."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("MNIST_URL", "GITHUB_URL", "COIL_URL"):
            monkeypatch.setattr(datasets, name, f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(datasets.pooch, "os_cache", lambda _: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory
        server.shutdown()


def test_mnist_is_verified_concatenated_and_cached(served_directory, monkeypatch):
    contents = [
        bytes(16) + PIXELS[:4].tobytes(),
        bytes(16) + PIXELS[4:].tobytes(),
        bytes(8) + b"\1\2\3\4",
        bytes(8) + b"\5\6",
    ]
    files = dict(zip(datasets.MNIST_MD5, map(gzip.compress, contents), strict=True))
    for name, content in files.items():
        (served_directory / name).write_bytes(content)
    with pytest.raises(ValueError, match="MD5"):
        datasets.load("mnist")
    monkeypatch.setattr(
        datasets, "MNIST_MD5", {n: hashlib.md5(c).hexdigest() for n, c in files.items()}
    )
    datasets.load("mnist")
    (served_directory / name).unlink()
    x, y = datasets.load("mnist", served_directory)
    np.testing.assert_array_equal(x, PIXELS)
    assert list(y) == [1, 2, 3, 4, 5, 6]


def test_coil20_is_sorted_by_object_and_pose(served_directory):
    with zipfile.ZipFile(served_directory / "coil-20-proc.zip", "w") as archive:
        for name, row in (("obj10__0", 2), ("obj2__10", 1), ("obj2__9", 0)):
            Image.fromarray(PIXELS[row].reshape(28, 28)).save(png := io.BytesIO(), "png")
            archive.writestr(f"coil-20-proc/{name}.png", png.getvalue())
    x, y = datasets.load("coil20")
    np.testing.assert_array_equal(x, PIXELS[:3])
    assert list(y) == [1, 1, 9]


def test_r_files_are_parsed(served_directory):
    tables = {
        "jlmelville/sneer/master/data/s1k.rda": pd.DataFrame(
            {"D0": [0.5, 1.5], "Label": pd.Categorical(["1", "0"])}
        ),
        "cran/RnavGraphImageData/master/data/frey.rda": pd.DataFrame(
            PIXELS.T.astype("i4")
        ).add_prefix("V"),
    }
    for name, table in tables.items():
        (path := served_directory / name).parent.mkdir(parents=True)
        rdata.write_rda(path, {path.stem: table})
    assert [part.tolist() for part in datasets.load("s1k")] == [[[0.5], [1.5]], [1, 0]]
    np.testing.assert_array_equal(datasets.load("frey").x, PIXELS)


def test_local_file_takes_precedence(tmp_path):
    np.savez(tmp_path / "frey.npz", x=PIXELS)
    x, y = datasets.load("frey", tmp_path)
    np.testing.assert_array_equal(x, PIXELS)
    assert y is None
    with pytest.raises(ValueError, match="must be one of"):
        datasets.load("minst")


def test_rectangles_are_labeled_by_aspect_ratio(monkeypatch):
    class GradientImages:  # a linear gradient, so that patches differ by a constant
        images = np.indices((1, 100, 100, 1))[1:3].sum(0)

    monkeypatch.setattr(synthetic, "load_sample_images", GradientImages)
    x, is_tall = synthetic.generate_rectangles(200)
    residual_images = x.reshape(-1, 28, 28).astype(int) - np.indices((28, 28)).sum(0)
    interior_indices = [
        i
        for i, image in enumerate(residual_images)
        if np.ptp(image) and not np.ptp(image[[0, -1]]) + np.ptp(image[:, [0, -1]])
    ]
    is_inside = residual_images[interior_indices] != residual_images[interior_indices, :1, :1]
    assert len(interior_indices) > 20
    np.testing.assert_array_equal(
        is_inside.any(2).sum(1) > is_inside.any(1).sum(1), is_tall[interior_indices]
    )
