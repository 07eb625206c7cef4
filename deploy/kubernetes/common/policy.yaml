# Mounted as the organisation's policy. An edit to the ConfigMap takes effect without a restart.
# To follow a signed policy instead, keep only `version` and add `source` (docs/rollout.md).
version: 1
credentials:
  - {variable: DEEPSEEK_API_KEY, file: /secrets/keys/DEEPSEEK_API_KEY, hosts: [api.deepseek.com]}
