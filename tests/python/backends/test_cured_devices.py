"""Detours on a device other than the CPU, which is imitated."""

from pathlib import Path

import pytest
from torch.utils import backend_registration

from support import run_python


@pytest.mark.sweep
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot define a device in Python",
)
def test_each_fault_of_an_imitated_device_is_cured():
    result = run_python(Path(__file__).with_name("curing_an_imitated_device.py"))
    assert "all checks ran" in result.stdout
