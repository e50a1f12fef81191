"""What the checks are given, and what several of them need. Checks never import each other."""
