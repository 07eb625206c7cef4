apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: dsh-egress-policy
    files: [policy.yaml, credentials.yaml]
    options: {disableNameSuffixHash: true}
  - name: dsh-egress-proxy
    envs: [proxy.env]
  - name: dsh-egress-agent
    envs: [agent.env]
