"""Runs a step, or one call in it, again: from a saved state, with other inputs, or with a cure."""
