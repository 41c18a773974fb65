"""What runs once in each pod: its first process, and the agent that watches its ranks."""
