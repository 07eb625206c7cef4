# yaml-language-server: $schema=policy.schema.json
# The model API and nothing else.
version: 1
unlisted: deny
tests:
  - {url: "https://api.deepseek.com/chat/completions", method: POST, expect: allow}
  - {url: "https://example.com/", expect: deny, reason: not_listed}
