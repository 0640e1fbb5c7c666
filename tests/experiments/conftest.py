"""Fixtures that run the experiments' commands at their `--quick` size, on small datasets."""

import importlib
import itertools

import numpy as np
import pytest
from sklearn.datasets import load_digits


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    directory, digits = tmp_path_factory.mktemp("data"), load_digits()
    images, labels = digits.images[:700], digits.target[:700]
    np.savez(directory / "mnist.npz", x=(15 * images).astype("u1").reshape(-1, 64), y=labels)
    np.savez(directory / "letter.npz", x=images[:, 2:6, 2:6].reshape(-1, 16), y=labels)
    return directory


@pytest.fixture
def run_command(data_dir, tmp_path, capsys):
    """Returns a function that runs a command, and returns its printed tables as lists of dicts."""

    def run_command(module, *arguments):
        common_arguments = ["--quick", "--data-dir", str(data_dir), "--out", str(tmp_path)]
        importlib.import_module(f"experiments.{module}").main([*arguments, *common_arguments])
        lines = capsys.readouterr().out.splitlines()
        groups = itertools.groupby(lines, lambda line: line.startswith("|"))
        return [parse_table(group) for is_table, group in groups if is_table]

    return run_command


def parse_table(lines):
    header, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [dict(zip(header, row, strict=True)) for row in rows]
