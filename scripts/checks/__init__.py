"""What scripts/test runs: the stages, and the checks that no ready-made tool makes."""
