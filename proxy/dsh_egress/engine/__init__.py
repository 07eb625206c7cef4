"""The addon, the dial gate and the server. The only importer of mitmproxy."""
