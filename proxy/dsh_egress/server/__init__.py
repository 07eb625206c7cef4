"""Our own host for the checks, and the one place where the parts are put together."""
