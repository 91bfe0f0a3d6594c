{{- /* The requests' ConfigMaps are needed whoever makes the roles. */}}
{{- range splitList "\n---\n" (.Files.Get "files/plugin-rbac.yaml") }}
{{- if or $.Values.rbac.create (eq (fromYaml .).kind "ConfigMap") }}
---
{{ . }}
{{- end }}
{{- end }}
