"""`run`: the command's environment and its confinement."""
