"""The doctor: finds the cause of a silent training failure.

Each row imports only from the rows below it:

    tools/               `suregrad run`, `selftest`, `inspect` and `check_sharding`
    diagnose, monitor    `diagnose`, `preflight` and `Monitor`
    cure/                finds and verifies detours
    checks/              one file for each check, and the registry that lists them
    detours/             routes an operation round its kernel
    replay/              runs a step again: saved state, finite differences, cures
    trace/               records a step: operations, modules, autograd nodes, the optimizer
    reference/           float64 formulas and tolerances
    the other modules    the report, and reading tensors without trusting torch's kernels
"""
