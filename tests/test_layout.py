"""The package keeps the layout that docs/design.md describes."""

import ast
import graphlib
import re
from collections import Counter

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "w2v_plugin"
SOURCES = sorted(PACKAGE.glob("*/**/*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_manuals_table():
    table = (ROOT / "docs/design.md").read_text().partition("## The package")[2]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    level = {name: n for n, row in enumerate(rows) for name in re.findall(r"\w+", row)}
    for path in SOURCES:
        own = path.relative_to(PACKAGE).parts[0]
        for name in imports(path):
            library, _, rest = name.partition(".")
            if library == "w2v_plugin":
                assert level.get(rest.partition(".")[0], len(rows)) >= level[own], (path, name)
            elif library.startswith("fairseq"):  # the exporter has fairseq check its result
                assert own == "plugin" or path.name == "to_fairseq.py", (path, name)


def test_only_the_back_ends_and_the_loss_ask_what_a_device_is():
    question = re.compile(r"\.type\s*(==|!=|in )|torch\.cuda\.|torch_xla|\.is_cuda")
    asking = {
        path.relative_to(PACKAGE).parts[0] for path in SOURCES if question.search(path.read_text())
    }
    assert asking == {"backends", "ctc"}


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_modules_import_each_other():
    """An import within a function counts too."""
    paths = {module_of(path): path for path in PACKAGE.rglob("*.py")}

    def modules(name):
        found = (x if x in paths else x.rpartition(".")[0] for x in imports(paths[name]))
        return {x for x in found if x in paths and x != name}

    graphlib.TopologicalSorter({name: modules(name) for name in paths}).prepare()


def test_no_class_name_is_used_twice():
    names = Counter(
        name for path in SOURCES for name in re.findall(r"^class (\w+)", path.read_text(), re.M)
    )
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    "pattern,owners",
    [
        ("import tqdm", {"progress.py"}),
        (r"os\.replace\(", {"outputs.py"}),
        ("OverridesParser", {"command.py"}),
        (r'(\[|get\()"extra_state"', {"run_state.py", "upgrade.py"}),
    ],
)
def test_each_piece_of_plumbing_has_one_place(pattern, owners):
    paths = PACKAGE.rglob("*.py")
    assert {path.name for path in paths if re.search(pattern, path.read_text())} == owners
