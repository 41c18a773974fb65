"""Pickles users' functions and values, for both the client and the ranks."""
