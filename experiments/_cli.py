"""Command-line options, result tables and the result cache that all experiments share."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tabulate import tabulate

type TableRow = dict[str, str]


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data-dir", type=Path, help="directory of NAME.npz files to use instead of downloads"
    )
    parser.add_argument(
        "--out",
        dest="output_directory",
        type=Path,
        default=Path("results"),
        help="directory for tables, figures and cached results",
    )
    parser.add_argument("--quick", action="store_true", help="smoke test at a minimal size")
    return parser


def get_output_path(args: argparse.Namespace, filename: str) -> Path:
    """Returns a path in the output directory, which it creates. `--quick` uses a subdirectory."""
    directory = args.output_directory / "quick" if args.quick else args.output_directory
    directory.mkdir(parents=True, exist_ok=True)
    return directory / filename


def report_table(args: argparse.Namespace, name: str, rows: list[TableRow]) -> None:
    """Prints `rows` as a Markdown table, and writes it to NAME.md."""
    table = tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)
    get_output_path(args, f"{name}.md").write_text(table + "\n", encoding="utf-8")
    print(f"\n{table}", flush=True)


class ResultCache:
    """Memoizes results in NAME.cache.json, so that an interrupted command resumes."""

    def __init__(self, args: argparse.Namespace, name: str) -> None:
        self.path = get_output_path(args, f"{name}.cache.json")
        self.results = json.loads(self.path.read_text()) if self.path.exists() else {}

    def get_or_compute(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Returns the result for the JSON-serializable `key`. Arrays come back as lists."""
        encoded_key = json.dumps(key, sort_keys=True)
        if encoded_key not in self.results:
            encoded_result = json.dumps(compute(), default=lambda array: array.tolist())
            self.results[encoded_key] = json.loads(encoded_result)
            temporary_path = self.path.with_suffix(".partial")
            temporary_path.write_text(json.dumps(self.results))
            temporary_path.replace(self.path)
        return self.results[encoded_key]
