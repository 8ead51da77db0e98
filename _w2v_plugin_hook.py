"""Start-up hook that lets fairseq 0.12 and hydra 1.0 load on current Python and torch.

A user dir loads too late for this, so `w2v_plugin_hook.pth` imports this module as Python starts.
It imports nothing and does nothing until one of the two libraries is imported.
Set W2V_PLUGIN_HOOK=0 to switch it off.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost every program milliseconds
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# For each library: the file that states its version, and the words that it must hold.
_VERSIONS = {
    "fairseq": ("version.py", '__version__ = "0.12.'),
    "hydra": ("__init__.py", '__version__ = "1.0.'),
}
_active: "set[str]" = set()


def _has_known_version(library: str, spec: "ModuleSpec") -> bool:
    name, words = _VERSIONS[library]
    try:
        with open(os.path.join(os.path.dirname(spec.origin or ""), name), encoding="utf-8") as file:
            return words in file.read()
    except OSError:
        return False


def _allowing_dataclass_defaults(get_field: "Any") -> "Any":
    """Python 3.11 refuses a dataclass instance as a default, and both libraries have many.

    fairseq reads these defaults back, so they cannot become factories.
    """

    def get_field_leniently(cls: type, name: str, *rest: "Any") -> "Any":
        default = getattr(cls, name, None)
        kind: Any = type(getattr(default, "default", default))
        ours = cls.__module__.partition(".")[0] in _active
        if not (ours and hasattr(kind, "__dataclass_fields__") and kind.__hash__ is None):
            return get_field(cls, name, *rest)
        kind.__hash__ = object.__hash__
        try:
            return get_field(cls, name, *rest)
        finally:
            kind.__hash__ = None

    return get_field_leniently


def _lend_jit_script(module: "ModuleType") -> "Any":
    """fairseq decorates a few functions with `torch.jit.script`, which torch 2.16 lacks.

    They work as plain Python. Returns `torch.jit` if the name has to be taken back.
    """
    jit: Any = sys.modules.get("torch.jit")
    if jit is None or hasattr(jit, "script") or not module.__name__.startswith("fairseq."):
        return None
    jit.script = lambda function: function
    return jit


def _mend_plugin_scan(plugins: "Any") -> None:
    """Hydra finds its own parts with `find_module`, which Python 3.12 removed."""
    import importlib
    import pkgutil
    from types import SimpleNamespace

    loader = SimpleNamespace(load_module=importlib.import_module)
    finder = SimpleNamespace(find_module=lambda name: loader)

    def walk_packages(**options: "Any") -> "Any":
        return ((finder, name, package) for _, name, package in pkgutil.walk_packages(**options))

    plugins.pkgutil = SimpleNamespace(walk_packages=walk_packages)


def _restore_typing_io() -> None:
    """Hydra's parser and antlr4 4.8 import `TextIO` from `typing.io`, which Python 3.13 removed."""
    import typing

    module: Any = type(sys)("typing.io")
    module.TextIO = typing.TextIO
    sys.modules.setdefault("typing.io", module)


def _quieten_ctrl_c() -> None:
    """The imports take seconds, and an interrupt in them would print pages of traceback."""
    report = sys.excepthook
    sys.excepthook = lambda kind, *rest: None if kind is KeyboardInterrupt else report(kind, *rest)


def _spare_the_collector(loader: "Any") -> None:
    """The imports make objects that last, and scanning them, then and at exit, costs seconds."""
    import gc

    execute = loader.exec_module

    def execute_uncollected(module: "ModuleType") -> None:
        gc.disable()
        try:
            execute(module)
        finally:
            gc.freeze()
            gc.enable()

    loader.exec_module = execute_uncollected


def _after_import(module: "ModuleType") -> None:
    if module.__name__ == "hydra.core.plugins" and sys.version_info >= (3, 12):
        _mend_plugin_scan(module)
    elif module.__name__ in ("fairseq_cli.hydra_train", "fairseq_cli.validate"):
        from w2v_plugin.plugin.patches import patch_command

        patch_command(module)


class _Finder:
    """Finds the libraries' modules as Python would, and mends them as they run."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if sys.meta_path[0] is not self and self in sys.meta_path:
            # pytest puts its finder first, and would load hydra, a plugin of its own, unmended.
            sys.meta_path.sort(key=lambda finder: finder is not self)
        library = name.partition(".")[0]
        if library not in _VERSIONS and library != "fairseq_cli":
            return None
        from importlib.machinery import PathFinder

        others = [PathFinder, *(other for other in sys.meta_path if other is not self)]
        found = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is None or type(spec.loader).__name__ != "SourceFileLoader":
            return spec
        top = getattr(sys.modules.get(library), "__spec__", None) or spec
        if library in _VERSIONS.keys() - _active and _has_known_version(library, top):
            _active.add(library)
            if library == "hydra" and sys.version_info >= (3, 13):
                _restore_typing_io()
        if library in _active or library == "fairseq_cli":
            self._wrap(spec.loader)
        if name == "fairseq_cli.hydra_train" and any("w2v_plugin" in word for word in sys.argv[1:]):
            _quieten_ctrl_c()
            _spare_the_collector(spec.loader)
        return spec

    @staticmethod
    def _wrap(loader: "Any") -> None:
        execute = loader.exec_module

        def execute_mended(module: "ModuleType") -> None:
            dataclasses: Any = __import__("dataclasses")
            get_field = dataclasses._get_field
            outermost = get_field.__module__ != __name__
            if outermost:
                dataclasses._get_field = _allowing_dataclass_defaults(get_field)
            lent = _lend_jit_script(module)
            try:
                execute(module)
            finally:
                dataclasses._get_field = get_field
                if lent:
                    del lent.script
            if module.__name__.partition(".")[0].removesuffix("_cli") in _active:
                _after_import(module)

        loader.exec_module = execute_mended


if os.environ.get("W2V_PLUGIN_HOOK") != "0":
    sys.meta_path.insert(0, _Finder())
