"""Pure builders of the objects that belong to a group."""
