"""Hosts, addresses, URLs, verdicts, records and limits. It imports nothing else of ours."""
