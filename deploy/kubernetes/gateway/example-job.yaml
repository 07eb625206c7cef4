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
          image: dsh
          args: [--profile, headless, "Say hello."]
          envFrom:
            - configMapRef: {name: dsh-egress-agent}
          env:
            - {name: HTTPS_PROXY, value: "http://$(DSH_EGRESS_SERVICE_HOST):8899"}
            - {name: HTTP_PROXY, value: $(HTTPS_PROXY)}
            - {name: https_proxy, value: $(HTTPS_PROXY)}
            - {name: http_proxy, value: $(HTTPS_PROXY)}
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
            secretName: dsh-egress-ca
            items: [{key: tls.crt, path: ca.pem}]
