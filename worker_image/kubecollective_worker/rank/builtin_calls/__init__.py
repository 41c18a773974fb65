"""The functions that the plugin runs on the ranks, by their names in the protocol."""
