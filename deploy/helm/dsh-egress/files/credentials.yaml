# A layer of its own, so that it holds whichever policy is the base.
version: 1
credentials:
  - {variable: DEEPSEEK_API_KEY, file: /secrets/keys/DEEPSEEK_API_KEY, hosts: [api.deepseek.com]}
