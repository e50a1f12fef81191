import os

import pytest

from suregrad.backends import audit

_ALWAYS_AUDITED = "test_compile.py", "test_reported_failures.py"


@pytest.fixture(autouse=True)
def without_audits(request, monkeypatch):
    """Nearly every call here is of a new kind, so auditing them all takes half as long again.

    `SUREGRAD_TEST_AUDITS=1` does so, which shows whether a change makes an audit refuse wrongly.
    """
    if not os.environ.get("SUREGRAD_TEST_AUDITS") and request.path.name not in _ALWAYS_AUDITED:
        monkeypatch.setattr(audit, "_is_exempt", lambda device: True)
