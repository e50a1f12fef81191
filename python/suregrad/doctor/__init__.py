"""The doctor: finds the cause of a silent training failure."""
