"""What stays on the machine: identity, telemetry and secrets."""
