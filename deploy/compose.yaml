# DSH on a network with no way out but the proxy. Needs Docker 26 or later.
#   DEEPSEEK_API_KEY=... WORKSPACE=$PWD docker compose -f deploy/compose.yaml run --rm dsh --profile headless "task"
name: dsh-egress

x-hardened: &hardened
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  proxy:
    <<: *hardened
    image: dsh-egress
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [serve, --listen, "0.0.0.0:8899", --allow-client, 172.31.99.0/24, --policy, /policy/policy.yaml]
    read_only: true
    restart: unless-stopped
    stop_grace_period: 35s
    environment:
      DEEPSEEK_API_KEY: ${DEEPSEEK_API_KEY:?the proxy holds the model key}
    volumes:
      - state:/var/lib/dsh-egress
      - ./compose-policy:/policy:ro
    networks: [agents, outside]

  # Copies the CA's certificate, and not its key, to where the agent can read it.
  certificate:
    <<: *hardened
    image: dsh-egress
    pull_policy: never
    entrypoint: [cp, /var/lib/dsh-egress/ca.pem, /var/lib/dsh-egress-ca/]
    read_only: true
    network_mode: none
    volumes:
      - state:/var/lib/dsh-egress:ro
      - certificate:/var/lib/dsh-egress-ca
    depends_on:
      proxy: {condition: service_healthy}

  dsh:
    <<: *hardened
    image: dsh
    build: dsh
    env_file: kubernetes/common/agent.env
    environment:
      HTTPS_PROXY: &proxy http://proxy:8899
      HTTP_PROXY: *proxy
      https_proxy: *proxy
      http_proxy: *proxy
      DEEPSEEK_API_KEY: dsh-egress-DEEPSEEK_API_KEY-placeholder
    volumes:
      - certificate:/etc/dsh-egress-ca:ro
      - ${WORKSPACE:?the directory that DSH works in}:/workspace
    networks: [agents]
    depends_on:
      certificate: {condition: service_completed_successfully}

networks:
  agents:
    internal: true
    # Leaves the bridge without an address. Otherwise the host's own services are reachable through it.
    driver_opts: {com.docker.network.bridge.inhibit_ipv4: "true"}
    ipam:
      config: [{subnet: 172.31.99.0/24}]
  outside: {}

volumes:
  state: {}
  certificate: {}
