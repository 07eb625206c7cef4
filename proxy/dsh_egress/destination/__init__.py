"""Where a request goes: host names, address classes and the resolver."""
