{{- if eq .Values.variant "sidecar" }}
# One DSH task with the proxy as a native sidecar (Kubernetes 1.29 or later). Copy the pod into your own workload.
apiVersion: batch/v1
kind: Job
metadata:
  name: dsh
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: rules
          image: {{ .Values.images.rules }}
          args: [/rules/rules.nft]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
          volumeMounts:
            - {name: rules, mountPath: /rules, readOnly: true}
        - name: proxy
          image: {{ .Values.images.proxy }}
          restartPolicy: Always
          envFrom:
            - configMapRef: {name: dsh-egress-proxy}
          startupProbe:
            httpGet: {path: /readyz, port: 8898}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 8898}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsUser: 10899 # the uid in rules.nft, which no other container may have
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/dsh-egress}
            - {name: policy, mountPath: /etc/dsh-egress, readOnly: true}
            - {name: ca, mountPath: /secrets/ca, readOnly: true}
            - {name: keys, mountPath: /secrets/keys, readOnly: true}
      containers:
        - name: dsh
          image: {{ .Values.images.dsh }}
          args: {{ toJson .Values.job.args }}
          envFrom:
            - configMapRef: {name: dsh-egress-agent}
          env:
            - {name: HTTPS_PROXY, value: "http://127.0.0.1:8899"}
            - {name: HTTP_PROXY, value: $(HTTPS_PROXY)}
            - {name: https_proxy, value: $(HTTPS_PROXY)}
            - {name: http_proxy, value: $(HTTPS_PROXY)}
            - {name: DEEPSEEK_API_KEY, value: dsh-egress-DEEPSEEK_API_KEY-placeholder}
          securityContext:
            runAsUser: 1000
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: certificate, mountPath: /etc/dsh-egress-ca, readOnly: true}
      volumes:
        - {name: rules, configMap: {name: dsh-egress-rules}}
        - {name: policy, configMap: {name: dsh-egress-policy}}
        - {name: state, emptyDir: {sizeLimit: {{ .Values.stateSize }}}}
        - {name: ca, secret: {secretName: {{ quote .Values.secrets.ca }}}}
        - {name: keys, secret: {secretName: {{ quote .Values.secrets.keys }}}}
        - name: certificate
          secret:
            secretName: {{ quote .Values.secrets.ca }}
            items: [{key: tls.crt, path: ca.pem}]
{{- end }}
