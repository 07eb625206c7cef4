"""Where the user answers: a local page, a terminal, and commands for scripts."""
