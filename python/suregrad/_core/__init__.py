"""What every other package may use: errors, argument checks, memory, and torch's private parts."""
