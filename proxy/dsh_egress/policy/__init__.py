"""The policy language: load, layer, verify, decide."""
