"""Byte streams, TLS, the CA and the resolver."""
