"""Records training steps. Start at tracer.py, or at events.py to see what a check is told."""
