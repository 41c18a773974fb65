"""Calls from clients: how they reach the ranks, in one order, and run there."""
