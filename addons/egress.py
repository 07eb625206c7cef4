"""dsh-egress inside stock mitmproxy: `mitmdump -s addons/egress.py`, or `mitmweb -s ...`.

Use the mitmdump that was installed with dsh-egress. Settings come from DSH_EGRESS_* variables.
"""

import os
import sys

try:
    from dsh_egress.addons import CHECKS
    from dsh_egress.mitm.install import install
except Exception as error:
    # mitmproxy would log this and forward traffic unchecked.
    print(f"dsh-egress: cannot load ({error}). Run the mitmdump that was installed with it.", file=sys.stderr)
    os._exit(2)

install(CHECKS)
