"""Runs the Python samples of each page, from top to bottom."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SAMPLES = {
    page.name: samples
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (samples := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", SAMPLES)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(SAMPLES[page]), page, "exec"), {"__name__": "sample"})
