{{- if eq .Values.variant "gateway" }}
apiVersion: v1
kind: Service
metadata:
  name: dsh-egress
  labels: {app.kubernetes.io/name: dsh-egress}
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app.kubernetes.io/name: dsh-egress}
  ports:
    - {name: proxy, port: 8899} # first, since DSH_EGRESS_PORT names the first
    - {name: admin, port: 8898}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dsh-egress
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: dsh-egress}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: dsh-egress}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 320
      securityContext:
        runAsUser: 10899
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: dsh-egress}
      containers:
        - name: proxy
          image: {{ .Values.images.proxy }}
          args: [serve, --listen, "[::]:8899", --drain-seconds, "300"]
          envFrom:
            - configMapRef: {name: dsh-egress-proxy}
          env:
            # Narrow this to your pod range. The NetworkPolicy admits only agents in any case.
            - {name: DSH_EGRESS_ALLOW_CLIENT, value: {{ join "," .Values.gateway.allowClients | quote }}}
            {{- if .Values.secrets.clients }}
            - {name: DSH_EGRESS_CLIENTS_FILE, value: /secrets/clients/clients}
            {{- end }}
          ports:
            - {name: proxy, containerPort: 8899}
            - {name: admin, containerPort: 8898}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 10} # until every node has stopped sending new connections here
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/dsh-egress}
            - {name: policy, mountPath: /etc/dsh-egress, readOnly: true}
            - {name: ca, mountPath: /secrets/ca, readOnly: true}
            - {name: keys, mountPath: /secrets/keys, readOnly: true}
            {{- if .Values.secrets.clients }}
            - {name: clients, mountPath: /secrets/clients, readOnly: true}
            {{- end }}
      volumes:
        - {name: policy, configMap: {name: dsh-egress-policy}}
        - {name: state, emptyDir: {sizeLimit: {{ .Values.stateSize }}}}
        - {name: ca, secret: {secretName: {{ quote .Values.secrets.ca }}}}
        - {name: keys, secret: {secretName: {{ quote .Values.secrets.keys }}}}
        {{- with .Values.secrets.clients }}
        - {name: clients, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dsh-egress
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: dsh-egress}
  minReplicas: {{ .Values.gateway.minReplicas }}
  maxReplicas: {{ .Values.gateway.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dsh-egress
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: dsh-egress}
{{- end }}
