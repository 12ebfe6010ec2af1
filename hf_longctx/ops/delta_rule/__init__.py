"""The gated delta rule, which is Gated DeltaNet's recurrence."""
