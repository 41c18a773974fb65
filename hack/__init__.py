"""Development tools: set-up, generators and the local cluster. None of it ships in the wheel."""
