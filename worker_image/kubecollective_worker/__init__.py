"""The runtime that is injected into the pods of a group. It needs only Ray and torch."""
