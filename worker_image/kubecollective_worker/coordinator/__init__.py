"""The coordinator of one group: a pure state machine, and a shell that talks to Ray."""
