version: 1
credentials:
  - {variable: DEEPSEEK_API_KEY, hosts: [api.deepseek.com]}
