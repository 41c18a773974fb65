"""Pure functions that build the Kubernetes objects of a group, one file for each kind."""
