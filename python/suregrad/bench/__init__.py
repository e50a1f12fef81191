"""The benchmark behind `suregrad bench`."""
