"""Tests that share one warm group on two nodes. Each leaves it Ready, with the same pods."""
