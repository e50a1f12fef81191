"""What has been released keeps working. released/ lists it, and can only grow.

`python tests/python/test_public_interface.py` adds what is new to the lists.
"""

import contextlib
import inspect
import io
import re
import subprocess
from pathlib import Path

import pytest
import torch

import suregrad
from suregrad.cli import main
from suregrad.integrations.transformers import DoctorCallback

HERE = Path(__file__).parent


def function_lines(name, function):
    """A line for each argument, so that a new optional one changes no other line."""
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    required = [x.name for x in parameters if x.default is x.empty and x.kind not in variadic]
    yield f"{name}({', '.join(required)})"
    for place, each in enumerate(parameters):
        by_keyword = each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
        yield f"{name} {'keyword' if by_keyword else place}: {each.replace(annotation=each.empty)}"


def class_lines(name, kind):
    parent = next(base for base in kind.__mro__[1:] if not base.__name__.startswith("_"))
    yield f"class {name}({parent.__name__})"
    own = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("suregrad"):
            own.update({**dict.fromkeys(inspect.get_annotations(base)), **vars(base)})
    for member, value in own.items():
        if member in ("__init__", "__enter__", "__exit__") or not member.startswith("_"):
            full = f"{name}.{member}"
            yield from function_lines(full, value) if inspect.isfunction(value) else [full]


def python_lines():
    exported = {name: getattr(suregrad, name) for name in suregrad.__all__}
    exported["integrations.transformers.DoctorCallback"] = DoctorCallback
    for name, value in exported.items():
        if inspect.isclass(value):
            yield from class_lines(name, value)
        else:
            yield from function_lines(name, value) if callable(value) else [name]
    for operator in [
        "loss",
        "token_stats",
        "gradients",
        "soft",
        "soft_gradients",
        "lstm",
        "lstm_gradients",
    ]:
        yield getattr(torch.ops.suregrad, operator).default.name()


def usage_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return printed.getvalue()


def command_lines():
    for command in ("", "run", "selftest", "inspect", "bench", "info"):
        usage = usage_of(*command.split()).partition("\n\n")[0]
        for flag in sorted(re.findall(r"(?<![\w-])(?!-h\b)--?\w[\w-]*", usage)):
            yield " ".join(["suregrad", *command.split(), flag])


def c_lines():
    """The order of a struct's fields is part of the interface, so each has its number."""
    header = (HERE.parents[1] / "include/suregrad.h").read_text("utf-8")
    header = re.sub(r"/\*.*?\*/|\\\n", " ", header, flags=re.DOTALL)
    yield from re.findall(r"#define SG_MAX_DIMS \d+|#define SG_\w+", header)
    code = " ".join(re.sub(r"^#.*", "", header, flags=re.MULTILINE).split())
    for name, body in re.findall(r"typedef enum (\w+) \{(.*?)\}", code):
        yield from (f"{name}: {each.strip()}" for each in body.split(",") if each.strip())
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", code):
        fields = body.split(";")[:-1]
        yield from (f"{name} {place}: {each.strip()}" for place, each in enumerate(fields))
    yield from re.findall(r"(?:SG_API|static inline) [^)]*\)", code)


LISTS = {"python_names.txt": python_lines, "flags.txt": command_lines, "c.txt": c_lines}


def listed(name):
    return (HERE / "released" / name).read_text("utf-8").splitlines()


def not_yet_listed(name):
    return [line for line in dict.fromkeys(LISTS[name]()) if line not in listed(name)]


def has_become_optional(line, present):
    """A required argument may get a default, which breaks no call."""
    if call := re.fullmatch(r"([\w.]+)\((.*)\)", line):
        required = call[2].split(", ")
        return any(f"{call[1]}({', '.join(required[:n])})" in present for n in range(len(required)))
    return any(each.startswith(f"{line}=") for each in present)


@pytest.mark.parametrize("name", LISTS)
def test_everything_that_was_released_is_still_there(name):
    present = set(LISTS[name]())
    assert [x for x in set(listed(name)) - present if not has_become_optional(x, present)] == []


@pytest.mark.parametrize("name", LISTS)
def test_everything_that_is_new_has_been_listed(name):
    assert not_yet_listed(name) == []


@pytest.mark.skipif(not (HERE.parents[1] / ".git").exists(), reason="there is no git history")
@pytest.mark.parametrize("name", LISTS)
def test_no_line_was_ever_taken_off_a_list(name):
    command = ["git", "log", "--patch", "--format=", "--no-renames", "--no-color", "--", name]
    history = subprocess.check_output(command, cwd=HERE / "released", text=True)
    assert set(re.findall(r"^\+(?!\+\+ )(.+)", history, re.MULTILINE)) <= set(listed(name))


def test_modules_that_the_first_release_pickled_give_the_same_results():
    """modules.pt was written by that release. It maps a name to (module, arguments, result)."""
    saved = torch.load(HERE / "released/modules.pt", weights_only=False)
    assert len(saved) == 5
    for module, arguments, expected in saved.values():
        result = module(*arguments)
        torch.testing.assert_close(result[0] if isinstance(result, tuple) else result, expected)
    suregrad.LSTM(4, 3).load_state_dict(saved["LSTM"][0].state_dict())


if __name__ == "__main__":
    for name in LISTS:
        new = not_yet_listed(name)
        with (HERE / "released" / name).open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in new)
