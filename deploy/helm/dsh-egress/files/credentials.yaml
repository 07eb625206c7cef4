# A layer of its own, so that it holds whichever policy is the base. If an organisation's policy lists
# DEEPSEEK_API_KEY, only that policy can bind it, so copy this entry there.
version: 1
credentials:
  - {variable: DEEPSEEK_API_KEY, file: /secrets/keys/DEEPSEEK_API_KEY, hosts: [api.deepseek.com]}
