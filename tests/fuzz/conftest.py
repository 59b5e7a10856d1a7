import logging

import pytest


@pytest.fixture(autouse=True)
def _drop_warnings():
    """Most inputs cause one, and pytest would keep them all."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)
