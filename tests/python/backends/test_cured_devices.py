"""Detours on a device other than the CPU, which is imitated."""

from pathlib import Path

import pytest

from support import needs_python_devices, run_python


@pytest.mark.sweep
@needs_python_devices
def test_each_fault_of_an_imitated_device_is_cured():
    result = run_python(Path(__file__).with_name("curing_an_imitated_device.py"))
    assert "all checks ran" in result.stdout
