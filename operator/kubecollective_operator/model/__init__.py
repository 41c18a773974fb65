"""Plain values that every layer of the operator shares."""
