"""Operating system services: processes, logs, sockets, GPU numbers and the run directory."""
