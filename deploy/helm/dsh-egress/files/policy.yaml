# Mounted as the organisation's policy. An edit to the ConfigMap takes effect without a restart.
# To follow a signed policy instead, add only `source` (docs/rollout.md).
version: 1
