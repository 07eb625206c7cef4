{{- if and (eq .Values.variant "gateway") .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: dsh-egress
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: dsh-egress}
  endpoints:
    - {port: admin, path: /metrics, interval: 30s}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: dsh-egress
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: dsh-egress-dashboard
  labels: {grafana_dashboard: "1"}
data:
  dsh-egress.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
