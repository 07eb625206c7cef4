"""What stock mitmproxy needs to host the checks safely. All use of its undocumented API is in this folder.

mitmproxy keeps its listener, its TLS towards clients, its order of hooks, its flows and all its addons. We add:

    install.py   the checks as the last addons, for the life of the process
    layers.py    which protocols a connection may speak
    http1.py     our reading of requests, with caps
    stream.py    the gate in place of mitmproxy's own connections
"""
