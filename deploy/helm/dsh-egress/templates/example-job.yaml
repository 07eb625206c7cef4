{{- if and (eq .Values.variant "gateway") .Values.job.example }}
# What an agent's pod needs: the label, the variables and the CA's certificate. Resume it once the gateway is ready.
apiVersion: batch/v1
kind: Job
metadata:
  name: dsh-example
spec:
  suspend: true
  backoffLimit: 0
  template:
    metadata:
      labels: {dsh-egress/agent: "true"}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: dsh
          image: {{ .Values.images.dsh }}
          # Kubernetes sets DSH_EGRESS_PORT from the Service, with brackets if its address is IPv6.
          command:
            - sh
            - -c
            - 'url="http://${DSH_EGRESS_PORT#tcp://}"; HTTPS_PROXY=$url HTTP_PROXY=$url https_proxy=$url http_proxy=$url exec dsh "$@"'
            - dsh
          args: {{ toJson .Values.job.args }}
          envFrom:
            - configMapRef: {name: dsh-egress-agent}
          env:
            - {name: DEEPSEEK_API_KEY, value: dsh-egress-DEEPSEEK_API_KEY-placeholder}
          securityContext:
            runAsUser: 1000
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: certificate, mountPath: /etc/dsh-egress-ca, readOnly: true}
      volumes:
        - name: certificate
          secret:
            secretName: {{ quote .Values.secrets.ca }}
            items: [{key: tls.crt, path: ca.pem}]
{{- end }}
