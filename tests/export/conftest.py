import re
import subprocess
import sys

import pytest

from w2v_plugin.export import to_web, web_runtime


@pytest.fixture
def without_npm(monkeypatch):
    """Gives a page a few bytes for its runtime, which is enough where no browser opens it."""
    runtime = {name: name.encode() for name in web_runtime._SHA256}
    monkeypatch.setattr(to_web, "get_runtime", lambda package: runtime)


@pytest.fixture
def run_readme():
    """Runs the Python of a folder's README there, without this package, and returns its lines."""

    def run(folder):
        blocks = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text("utf-8"), re.S)
        program = "\n".join(["import sys; sys.modules['w2v_plugin'] = None", *blocks])
        command = [sys.executable, "-X", "utf8", "-c", program]
        return subprocess.check_output(command, cwd=folder, encoding="utf-8").splitlines()

    return run
