import logging

import pytest


@pytest.fixture
def no_schedule_is_rejected(caplog):
    """On a GPU the tuner would hide a wrong schedule behind the plain one."""
    with caplog.at_level(logging.INFO, "cellfuse.cuda"):
        yield
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING]
