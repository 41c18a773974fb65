"""The life of one rank: joins a communicator, runs calls, and leaves it."""
