"""Creates, verifies, monitors and aborts torch process groups, on any backend."""
