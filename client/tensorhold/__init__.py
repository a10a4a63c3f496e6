"""Tensorhold: an exact, durable and fast store for tensors and checkpoints.

The names are those of `public.py`. It is imported at the first use of one, so that the command line can
print its help without waiting for NumPy.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorhold import dcp as dcp
    from tensorhold.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.isidentifier() and name != "__pycache__" and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        public = importlib.import_module(f"{__name__}.public")
        if name not in ("__all__", *public.__all__):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(public, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
