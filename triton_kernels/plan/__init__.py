"""The host code that turns a `LaunchConfig` into the buffers and launches of a `LaunchPlan`."""
