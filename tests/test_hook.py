"""The start-up hook, in fresh interpreters."""

import subprocess
import sys

import pytest

from tests.support import ROOT, environment


def python(code, **env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=environment(**env))


def test_other_programs_import_one_module_more():
    code = "import sys; print(*sys.modules)"
    assert "_w2v_plugin_hook" in python(code).stdout.split()
    # -S leaves out other packages' start-up hooks, which may import anything.
    alone = [sys.executable, "-S", "-c", f"import _w2v_plugin_hook; {code}"]
    loaded = set(subprocess.check_output(alone, cwd=ROOT, text=True).split())
    assert not loaded & {"w2v_plugin", "dataclasses", "typing", "torch"}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 needs no mending")
def test_hydra_imports_with_the_hook_and_not_without():
    code = "import hydra.core.plugins as p; p.Plugins.instance()"
    assert python(code).returncode == 0
    assert "mutable default" in python(code, W2V_PLUGIN_HOOK=0).stderr


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 needs no mending")
def test_dataclasses_stay_strict_for_everyone_else():
    code = """
import dataclasses, hydra.conf
assert dataclasses._get_field.__module__ == "dataclasses" and hydra.conf.RunDir.__hash__ is None
@dataclasses.dataclass
class Mine:
    run: object = hydra.conf.RunDir()
"""
    assert "mutable default <class 'hydra.conf.RunDir'> for field run" in python(code).stderr


def test_other_versions_are_left_alone(tmp_path):
    (tmp_path / "hydra").mkdir()
    (tmp_path / "hydra/__init__.py").write_text(
        '__version__ = "1.3.2"\nimport dataclasses\nprint(dataclasses._get_field.__module__)'
    )
    assert python("import hydra", PYTHONPATH=tmp_path).stdout == "dataclasses\n"


@pytest.mark.parametrize(("word", "spared"), [("w2v_plugin", True), ("another_dir", False)])
def test_only_our_runs_keep_their_imports_from_the_collector(word, spared):
    code = f"""
import gc, sys
sys.argv[1:] = ["--user-dir", "{word}"]
before, scans = gc.get_freeze_count(), []
gc.callbacks.append(lambda *_: scans.append("torch" in sys.modules))
import fairseq_cli.hydra_train
print(gc.isenabled(), gc.get_freeze_count() > before, not any(scans))
"""
    assert python(code).stdout.splitlines()[-1] == f"True {spared} {spared}"
