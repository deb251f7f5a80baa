apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "roced.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "roced.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "roced.labels" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metrics.port | quote }}
    spec:
      automountServiceAccountToken: false
      # roced tells the processes of a pod apart by their PIDs.
      hostPID: true
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: roced
          {{- include "roced.image" . | nindent 10 }}
          command:
            - /usr/bin/roced
            - --namespaces-dir=/pods
            - --interface={{ join "," .Values.interfaces }}
            - --metrics-listen=:{{ .Values.metrics.port }}
          env:
            {{- range $key, $value := .Values.settings }}
            - name: ROCED_{{ $key | upper | replace "-" "_" }}
              value: {{ ternary (toJson $value) $value (kindIs "float64" $value) | quote }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources.roced }}
          securityContext:
            {{- include "roced.confined" . | nindent 12 }}
            capabilities:
              drop: [ALL]
              # NET_ADMIN finds a client's network namespace, SYS_ADMIN enters it, and SYS_NICE puts workers ahead of programs that spin.
              add: [NET_ADMIN, SYS_ADMIN, SYS_NICE]
          volumeMounts:
            - {name: pods, mountPath: /pods}
            - {name: run, mountPath: /run/roced}
        - name: device-plugin
          {{- include "roced.image" . | nindent 10 }}
          command:
            - /usr/bin/roced-device-plugin
            - -resource={{ .Values.resourcePrefix }}/{{ .Values.resourceName }}
            - -count={{ int .Values.rdmaHcaMax }}
            - -host-dir={{ .Values.hostDir }}
            - -health=http://127.0.0.1:{{ .Values.metrics.port }}/healthz
          readinessProbe:
            httpGet: {path: /, port: 9792}
          resources: {{ toJson .Values.resources.plugin }}
          securityContext:
            {{- include "roced.confined" . | nindent 12 }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: lib, mountPath: {{ .Values.hostDir }}/lib}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
      volumes:
        - name: pods
          hostPath: {path: {{ .Values.hostDir }}/run, type: DirectoryOrCreate}
        - name: lib
          hostPath: {path: {{ .Values.hostDir }}/lib, type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: run
          emptyDir: {medium: Memory}
