"""Prints a dataclass's signature as its user would write it, and not as Python stores it."""

import dataclasses
from typing import Any

from sphinx.application import Sphinx


def _argument(field: dataclasses.Field[Any]) -> str:
    if field.default_factory is not dataclasses.MISSING:
        return f"{field.name}={field.default_factory()!r}"
    if field.default is dataclasses.MISSING:
        return field.name
    kind = type(field.default)
    if dataclasses.is_dataclass(kind) and field.default == kind():
        return f"{field.name}={kind.__name__}()"
    return f"{field.name}={field.default!r}"


def _signature(app: Sphinx, what: str, name: str, value: Any, *_: Any) -> tuple[str, None] | None:
    if what != "class" or not dataclasses.is_dataclass(value):
        return None
    public = [field for field in dataclasses.fields(value) if field.init and field.name[0] != "_"]
    return f"({', '.join(map(_argument, public))})", None


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("autodoc-process-signature", _signature)
    return {"parallel_read_safe": True}
