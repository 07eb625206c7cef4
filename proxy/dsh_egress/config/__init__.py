"""Settings, policy files and signed sources, and keeping them current."""
