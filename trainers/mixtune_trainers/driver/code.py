"""Gets the user's module behind `model.factory` to the workers, which may be on other machines."""

import importlib
import sys
import sysconfig
import tempfile
from pathlib import Path

from mixtune import PACKAGES


def factory_sources(factory: str | None) -> dict[str, bytes]:
    """The factory's package, and the modules beside it that have been imported. Nothing for an installed one."""
    if factory is None:
        return {}
    top = importlib.import_module(factory.partition(":")[0].partition(".")[0])
    place = Path(next(iter(top.__path__)) if hasattr(top, "__path__") else top.__file__ or "")
    root = place.parent
    if root in {Path(sysconfig.get_path(kind)) for kind in ("purelib", "platlib", "stdlib")}:
        return {}
    files: set[Path] = set()
    for name in {name.partition(".")[0] for name in list(sys.modules)} - {*PACKAGES, "__main__"}:
        module = sys.modules.get(name)
        file = getattr(module, "__dict__", {}).get("__file__")
        if file == str(root / f"{name}.py"):
            files.add(Path(file))
        elif file == str(root / name / "__init__.py") or root / name == place:
            files.update((root / name).rglob("*.py"))
    return {str(file.relative_to(root)): file.read_bytes() for file in files}


def install_sources(code: dict[str, bytes]) -> None:
    if code:
        root = Path(tempfile.mkdtemp(prefix="mixtune-code-"))
        for name, source in code.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(source)
        sys.path.insert(0, str(root))
