"""The Python client. Only `cluster` and `portforward` need more than the standard library."""
