"""Verified, warm collective groups on Kubernetes."""
