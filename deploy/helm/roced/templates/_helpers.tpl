{{- define "roced.labels" -}}
app.kubernetes.io/name: roced
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "roced.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Both containers are root, since the node's directories are root's. */}}
{{- define "roced.confined" -}}
runAsUser: 0
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
{{- end }}
