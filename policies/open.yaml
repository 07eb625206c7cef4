# yaml-language-server: $schema=policy.schema.json
# Read from and send to any public address, on ports 80 and 443. Secrets and telemetry are still stopped.
version: 1
unlisted: allow
tests:
  - {url: "https://example.com/upload", method: POST, body: data, expect: allow}
  - {url: "http://10.0.0.1/", expect: deny, reason: non_public_address}
