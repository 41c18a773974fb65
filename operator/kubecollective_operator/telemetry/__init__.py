"""The operator's log and its Prometheus metrics."""
