"""The Python examples in the README and the manual run as they stand."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "trained"),
    [
        ("README.md", "model"),
        ("docs/models.md", "model"),
        ("docs/lstm.md", "model"),
        ("docs/losses.md", "hidden"),
        ("docs/doctor.md", "model"),
    ],
)
def test_the_examples_run(page, trained):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(code, names)
    tensors = names[trained].parameters() if trained == "model" else [names[trained]]
    assert sum(each.grad.abs().sum() for each in tensors if each.requires_grad) > 0
