"""Runs every Python block of the README and the docs, and every example in a docstring."""

import doctest
import importlib
import inspect
import pathlib
import pkgutil
import re

import keras
import matplotlib
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg

pytestmark = pytest.mark.quick

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


def is_as_said(printed, said):
    """A comment that quotes only the start ends with an ellipsis."""
    return printed.startswith(said[:-4]) if said.endswith(" ...") else printed == said


@pytest.mark.optimized
@pytest.mark.filterwarnings("ignore:A training step was skipped")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_it_says(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # A file, so that AutoGraph finds the source.
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    script.write_text(code, "utf-8")
    lines = enumerate(code.splitlines(), 1)
    promised = {n: m[1] for n, line in lines if (m := re.fullmatch(r" *print\(.*\)  # (.*)", line))}
    printed = []

    def noting_print(*values):
        """Each call's whole output is compared with the comment on its own line."""
        if (line := inspect.currentframe().f_back.f_lineno) in promised:
            printed.append((" ".join(map(str, values)), promised[line]))

    exec(compile(code, script, "exec"), {"__name__": "page", "print": noting_print})
    assert [(ours, said) for ours, said in printed if not is_as_said(ours, said)] == []
    assert len({said for _, said in printed}) == len(set(promised.values()))


def test_docstring_examples_run():
    names = {"keras": keras, "mixedgrad": mg, "np": np, "tf": tf}
    folders = {"mixedgrad.": mg.__path__[:1], "mixedgrad.layers.": mg.layers.__path__}
    results = [
        doctest.testmod(importlib.import_module(module.name), extraglobs=names)
        for prefix, path in folders.items()
        for module in pkgutil.walk_packages(path, prefix)
    ]
    assert (
        sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)
    )


def test_docstring_examples_stand_in_a_section():
    """Anywhere else, Markdown takes `>>>` for block quotes, and the site shows no code."""
    files = [*ROOT.glob("mixedgrad/**/*.py"), *ROOT.glob("layers/*.py")]
    paragraphs = [each for file in files for each in file.read_text("utf-8").split("\n\n")]
    examples = [each for each in paragraphs if ">>> " in each]
    assert examples
    assert [each for each in examples if not each.lstrip().startswith("Examples:")] == []
