"""Puts the calls to a role in one order, and decides what happens after one fails."""
