"""Every deadline and cap, in one place. docs/limits.md lists them for users."""

KIB, MIB = 1 << 10, 1 << 20

HEAD_BYTES = 128 * KIB
HEAD_FIELDS = 1000
HEAD_SECONDS = 30
"""To finish a TLS handshake or a request's head, once begun."""
IDLE_SECONDS = 120
"""For a client connection that carries no request."""
SILENT_SECONDS = 3
"""For a client to speak on a refused CONNECT, after which it is waiting for a greeting that will not come."""
STALL_SECONDS = 900
"""For a request or response to make progress. DSH lets a model stream idle for 300 s."""
TUNNEL_IDLE_SECONDS = 4 * 3600
LINGER_SECONDS = 30
"""For a refused client to finish an upload, which is discarded, so that it can read the refusal."""
DNS_SECONDS = 5
CONNECT_SECONDS = 10
"""To reach an origin, TLS handshake and parent proxy included."""

HELD_BODY_BYTES = 256 * MIB
"""A body that must be read whole (a JSON model request), before and after decoding."""
HELD_TOTAL_BYTES = 512 * MIB
HELD_STALL_SECONDS = 60
SMALL_BODY_BYTES = 8 * MIB
"""Up to this size a held body may draw on a reserve, so that large ones cannot starve it."""
HELD_RESERVE_BYTES = 256 * MIB
TOP_LEVEL_MEMBERS = 10_000
PARSED_VALUES = 2_000_000
"""In a model request that has to be parsed to see whether it names a URL to fetch."""
REDACTIONS = 50_000
AMBIGUOUS_PATH_BYTES = 4 * KIB
PATH_SEGMENTS = 256
EXPANSION = 100
"""A compressed upload may decode to HELD_BODY_BYTES plus this many times its own size."""
WEBSOCKET_MESSAGE_BYTES = 32 * MIB
PIECES_PER_TURN = 128
"""Chunks or frames that one connection may have handled before the others get a turn."""
INTERIM_RESPONSES = 1000

READ_BODY_BYTES = 4 * MIB
"""A larger body is a send, whatever its shape."""
GRAPHQL_BYTES = 64 * KIB

QUESTION_SECONDS = 45
"""For a request to wait for the user. DSH's bash tool gives up at 60."""
QUESTIONS = 20
HELD_REQUESTS = 64
ANSWER_SECONDS = 600
"""For a question to stay open, and for a "no" or an unused "once" to stand."""

HTTP2_STREAMS = 256
HTTP2_HEADER_BLOCK_BYTES = 64 * KIB
"""As it is sent. Decoded, it is a head like any other."""
HTTP2_RESETS, HTTP2_RESETS_PER_SECOND = 1000, 100
HTTP2_WINDOW_BYTES = 256 * KIB
HTTP2_GROWN_WINDOW_BYTES = 8 * MIB
HTTP2_GROWTH_BYTES = 32 * MIB
"""What the windows of one connection may grow by, together."""
TURN_SECONDS = 0.002
"""How long one connection may work before the others get a turn."""

CONNECTIONS = 10_000
KEPT_SECONDS = 50
"""For an idle connection to an origin. Servers and balancers often close theirs after 60."""
KEPT_PER_ORIGIN = 64
KEPT_CONNECTIONS = 256
SHARED_SECONDS = 600
"""After this an HTTP/2 connection to an origin gets no new stream, so that its name is looked up again."""

SPARE_SECONDS = 25
SPARE_WARM_SECONDS = 300
SPARES_PER_HOST = 2
SPARE_HOSTS = 8

POLICY_BYTES = 8 * MIB
POLICY_DEPTH = 16
POLICY_VALUES = 1_000_000
POLICY_FETCH_SECONDS = 5
"""For the download of a signed policy or a list to make progress."""
DOWNLOAD_SECONDS = 600
POLICY_START_SECONDS = 2
"""For a start that has a good copy to wait for a newer one."""
LIST_BYTES = 256 * MIB
LIST_TABLES = 32
RECORD_BYTES = MIB
SINK_SECONDS = 20
LAST_RECORDS_SECONDS = 3
"""At exit, for a sink or a slow reader to take the last records."""
HOOK_SECONDS = 60
CHILD_SECONDS = 300
"""For a child process to parse a large body or list."""

CREDENTIAL_FILE_BYTES = 16 * MIB

AUDIT_FILE_BYTES = 64 * MIB
AUDIT_FILES = 5
"""Rotated files that are kept."""
