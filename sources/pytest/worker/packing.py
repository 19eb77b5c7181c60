"""Turn reports and plugins' data into text, for another session of the same Python to read.

Tuples and bytes must survive, so JSON will not do. Only plain values travel, as under xdist. Any
other object becomes the nearest plain value, so reading never imports or runs anything.
"""

from __future__ import annotations

from binascii import a2b_base64, b2a_base64
from io import BytesIO
from pickle import Pickler, Unpickler, UnpicklingError
from typing import Any

_PLAIN: dict[str, Any] = {
    kind.__name__: kind for kind in (str, int, float, complex, bytes, tuple, list, set, dict)
}


class _PlainPickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        """pickle asks this only about what is not exactly of a plain type."""
        if isinstance(value, type) and value in _PLAIN.values():
            return NotImplemented
        if isinstance(value, complex):
            return complex, (value.real, value.imag)
        kind: Any
        for kind in (int, float, bytes, tuple, list, set, dict):
            if isinstance(value, kind):
                return kind, (kind(value),)
        try:
            return str, ("".join(str(value)),)
        except Exception:
            return str, (object.__repr__(value),)


class _PlainUnpickler(Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "builtins" and name in _PLAIN:
            return _PLAIN[name]
        raise UnpicklingError(f"{module}.{name} is no plain value")


def packed(value: Any) -> str:
    file = BytesIO()
    _PlainPickler(file, protocol=4).dump(value)
    return b2a_base64(file.getvalue(), newline=False).decode()


def unpacked(text: str) -> Any:
    return _PlainUnpickler(BytesIO(a2b_base64(text))).load()
