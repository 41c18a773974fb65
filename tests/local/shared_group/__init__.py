"""Tests that share one local group. Each leaves it Ready, and none relies on an earlier one."""
