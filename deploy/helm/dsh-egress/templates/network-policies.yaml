{{- if eq .Values.variant "gateway" }}
# These need a network plugin that enforces them. Policies add up, so no other may allow an agent's egress.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dsh-agents
spec:
  podSelector:
    matchLabels: {dsh-egress/agent: "true"}
  policyTypes: [Ingress, Egress]
  # Not even DNS, since a lookup can carry data out. Agents find the gateway by its Service's address.
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: dsh-egress}
      ports: [{port: 8899, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dsh-egress
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: dsh-egress}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dsh-egress/agent: "true"}
      ports: [{port: 8899, protocol: TCP}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.monitoring.namespace }}}
      ports: [{port: 8898, protocol: TCP}]
{{- end }}
