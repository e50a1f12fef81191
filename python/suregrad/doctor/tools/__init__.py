"""What stands behind `suregrad run`, `selftest` and `inspect`, and `check_sharding`."""
