# yaml-language-server: $schema=policy.schema.json
# In force when there is no other policy. A key that your policy omits takes its value from here.
version: 1
unlisted: read             # read any public address on ports 80 and 443; sending needs a rule
read_budget: 256 KiB       # what those reads may carry in an hour
mode: enforce
privacy:
  telemetry: block
  identity_headers: strip
  body_extensions: strip
secrets:
  tripwire: true
