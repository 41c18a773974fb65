"""These tests start real Ray clusters, so they run only where nothing can leave the machine."""

import pytest

from hack.isolated import routed_interfaces


def pytest_runtest_setup(item):
    # A hook and not a fixture, so that it comes before any fixture can start Ray.
    if interfaces := routed_interfaces():
        pytest.fail(
            f"There is a route out through {', '.join(sorted(interfaces))}. "
            "Run these tests as: python -m hack.isolated pytest tests/runtime",
            pytrace=False,
        )
