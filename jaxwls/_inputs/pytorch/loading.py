"""Register the operator as soon as PyTorch is imported, be that before jaxwls or after it.

The first call with a tensor would be too late: a process may only load an exported program.
"""

import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The modules of these names, once PyTorch is there
calls: Any = None
tracing: Any = None


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _load() -> None:
    global calls, tracing
    try:
        tracing = importlib.import_module(".tracing", __package__)
        calls = importlib.import_module(".calls", __package__)
    except (ImportError, AttributeError) as error:  # which must not break the user's import
        warnings.warn(f"jaxwls cannot work with this version of PyTorch: {error}", stacklevel=2)


class Loader:
    """PyTorch's own loader, followed by `_load`."""

    def __init__(self, own: Any, finder: "Finder") -> None:
        self.own, self.finder = own, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.own
        self.own.exec_module(module)
        if self.finder in sys.meta_path:
            sys.meta_path.remove(self.finder)
        _load()


class Finder:
    """Stays until PyTorch has run, since libraries also look for it without importing it."""

    def __init__(self) -> None:
        self.is_asking = False

    def find_spec(
        self, name: str, path: object = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self.is_asking:
            return None
        self.is_asking = True  # the other finders answer; Python holds the import lock meanwhile
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = Loader(spec.loader, self)
        return spec


def load_with_torch() -> None:
    if sys.modules.get("torch") is None:
        sys.meta_path.insert(0, Finder())
    else:
        _load()
