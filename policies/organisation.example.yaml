# yaml-language-server: $schema=policy.schema.json
# An organisation's policy, ready to sign. docs/rollout.md takes it from here to every machine.
version: 1
revision: 1                 # raise it with every change: a lower or reused one is rejected
expires: 2030-01-01         # from then on all traffic is refused, so a stale copy cannot be served for ever

mode: report                # log what the rules would refuse; change to enforce once the list is right
unlisted: deny              # the model API needs no rule

allow:
  - docs.example.com                        # that name only, on ports 80 and 443
  - "**.example.org"                        # the name and its subdomains
  - host: git.example.com                   # reading, in one group only
    methods: [GET, HEAD]
    paths: ["/acme/**"]
  - host: git.example.com                   # SSH, as an opaque tunnel
    ports: [22]
    inspect: false
  - host: mirror.corp.example               # the only name that may have a private address
    private: [10.20.0.0/16]

deny:
  - {host: "**.files.example", reason: Use the company file share.}

launch:
  require_confinement: true # forbids --no-confine

tests:
  - {url: "https://api.deepseek.com/chat/completions", method: POST, expect: allow}
  - {url: "https://api.deepseek.com/v1/tools/fetch", method: POST, expect: deny}
  - {url: "https://git.example.com/acme/app", expect: allow}
  - {url: "https://git.example.com/acme/../other", expect: deny}
  - {url: "https://mirror.corp.example/", resolves_to: 10.20.1.1, expect: allow}
  - {url: "https://docs.example.com/", resolves_to: 10.20.1.1, expect: deny, reason: non_public_address}
