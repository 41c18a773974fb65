"""`kubectl collective`. kubectl finds it on the PATH, as `kubectl-collective`."""
