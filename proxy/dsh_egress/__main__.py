import os
import sys

# `python -m` puts the working directory first, and that belongs to whatever repository was cloned.
sys.path[:] = [entry for entry in sys.path if entry != os.getcwd()]

from dsh_egress.cli.main import main  # noqa: E402

main()
