apiVersion: v1
kind: ConfigMap
metadata:
  name: dsh-egress-policy
data:
  policy.yaml: {{ .Values.policy | default (.Files.Get "files/policy.yaml") | toJson }}
  credentials.yaml: {{ .Files.Get "files/credentials.yaml" | toJson }}
  {{- range $name, $text := .Values.policyFiles }}
  {{ toJson $name }}: {{ toJson $text }}
  {{- end }}
{{- range list "proxy" "agent" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: dsh-egress-{{ . }}
data:
  {{- range $.Files.Lines (printf "files/%s.env" .) }}
  {{- $pair := splitn "=" 2 . }}
  {{ $pair._0 }}: {{ toJson $pair._1 }}
  {{- end }}
{{- end }}
{{- if eq .Values.variant "sidecar" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: dsh-egress-rules
data:
  rules.nft: {{ .Files.Get "files/rules.nft" | toJson }}
{{- end }}
