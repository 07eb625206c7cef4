groups:
  - name: dsh-egress
    rules:
      - alert: DshEgressDown
        expr: absent(up{job="dsh-egress"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No replica answers, so agents have no network."}
      - alert: DshEgressSecretDetected
        expr: sum(increase(dsh_egress_decisions_total{reason="secret_detected"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: An agent tried to send a secret. The audit log says which.}
      - alert: DshEgressPolicyRejected
        expr: max(dsh_egress_policy_rejected) == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The newest policy is not in force. The proxy's own log says why.}
      - alert: DshEgressPolicyExpires
        expr: min(dsh_egress_policy_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        labels: {severity: critical}
        annotations: {summary: "The policy expires within a week, and all traffic is then refused."}
      - alert: DshEgressCaExpires
        expr: min(dsh_egress_ca_expiry_timestamp_seconds > 0) - time() < 30 * 86400
        labels: {severity: warning}
        annotations: {summary: "The CA expires within 30 days, and the proxy then stops."}
      - alert: DshEgressSinkBehind
        expr: max(min_over_time(dsh_egress_sink_backlog_bytes[15m])) > 1e6
        labels: {severity: warning}
        annotations: {summary: Records have waited for a sink for 15 minutes. They are lost if that pod is deleted.}
      - alert: DshEgressFailing
        expr: sum(increase(dsh_egress_decisions_total{reason="internal_error"}[10m])) > 0
        labels: {severity: critical}
        annotations: {summary: "Requests are refused for a fault of the proxy, such as a full disk."}
