"""The Ray actor in each worker pod that monitors its ranks and starts a job's processes."""
