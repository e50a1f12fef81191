"""Prints the API reference, from the docstrings of the public names.

Usage: python scripts/api_reference.py > docs/api.md
"""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import suregrad
from suregrad.integrations.transformers import DoctorCallback

PUBLIC = {name: getattr(suregrad, name) for name in suregrad.__all__ if name != "__version__"}
PUBLIC["integrations.transformers.DoctorCallback"] = DoctorCallback


def signature(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def markdown(value: Any) -> str:
    """Its own docstring, with the sections of Google's style as lists."""
    text = inspect.cleandoc(value.__doc__ or "").replace("``", "`")
    text = re.sub(r"\n {8,}", " ", text)
    text = re.sub(r"^ {4}([\w*, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(\w+):$", r"**\1**\n", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}", "", text, flags=re.MULTILINE)


def describe(name: str, value: Any) -> Iterator[str]:
    yield f"## {name}"
    members = vars(value) if inspect.isclass(value) else {}
    if not members or "__init__" in members or "_fields" in members:
        yield signature(name, value)
    yield markdown(value)
    for member, method in members.items():
        if member.startswith("_"):
            continue
        if isinstance(method, property):
            yield f"`{name}.{member}`"
        elif inspect.isfunction(method) and (method.__doc__ or member == "forward"):
            yield signature(f"{name}.{member}", method)
        else:
            continue
        yield markdown(method)


def reference() -> str:
    parts = [
        "# API reference",
        "`scripts/api_reference.py` generates this page from the docstrings.",
    ]
    for name in sorted(PUBLIC, key=lambda name: (inspect.isclass(PUBLIC[name]), name.lower())):
        parts += describe(name, PUBLIC[name])
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(reference())
