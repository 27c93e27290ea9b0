{{/* Checks `config` against files/settings.yaml, reading each value as the service will. */}}

{{/* A value as the service sees it. Empty if it leaves the setting at its default. */}}
{{- define "kvstore.setting.text" -}}
{{- $text := kindIs "string" . | ternary . (toJson .) | trim -}}
{{- if not (has (lower $text) (list "~" "null" "none")) }}{{ $text }}{{ end -}}
{{- end }}

{{/* Takes a format and a text. Gives the number, in bytes or seconds, or nothing if it is none. */}}
{{- define "kvstore.setting.number" -}}
{{- $format := first . -}}
{{- $text := last . | lower -}}
{{- $decimal := `([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,2})?` -}}
{{- $digits := `^\+?[0-9]+(_[0-9]+)*(\.0+)?$` -}}
{{- $units := dict "" 1 -}}
{{- if eq $format "size" -}}
{{- $text = $text | replace "_" "" -}}
{{- $units = dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 -}}
{{- else if eq $format "duration" -}}
{{- $units = dict "" 1 "ms" 0.001 "s" 1 "m" 60 "min" 60 "h" 3600 "d" 86400 -}}
{{- else if or (eq $format "fraction") (regexMatch $digits $text) -}}
{{- $text = $text | replace "_" "" | trimPrefix "+" -}}
{{- else -}}
{{- $text = "" -}}
{{- end -}}
{{- $number := regexFind (print "^" $decimal) $text -}}
{{- $unit := trimPrefix $number $text | trim -}}
{{- if eq $format "size" }}{{ $unit = trimSuffix "b" $unit }}{{ end -}}
{{- if and $number (hasKey $units $unit) -}}
{{- $number = mulf $number (get $units $unit) -}}
{{- eq $format "size" | ternary (floor $number) $number -}}
{{- end -}}
{{- end }}

{{/* Takes a setting's rule and a text. Gives what the text must be, or nothing if it is that. */}}
{{- define "kvstore.setting.expected" -}}
{{- $rule := first . -}}
{{- $text := last . -}}
{{- if eq $rule.format "choice" -}}
{{- if not (has (lower $text) $rule.of) }}one of {{ join ", " $rule.of }}{{ end -}}
{{- else if eq $rule.format "boolean" -}}
{{- if not (regexMatch `^(true|false|yes|no|on|off|[tfyn01])$` (lower $text)) }}true or false{{ end -}}
{{- else if eq $rule.format "prefix" -}}
{{- if not (regexMatch `^[^{}\x00-\x20]{1,128}$` $text) }}1 to 128 characters without spaces or braces{{ end -}}
{{- else if eq $rule.format "nodes" -}}
{{- if not (regexMatch `^(auto|all|inherit|[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*)$` (lower $text)) }}auto, all, inherit, or nodes such as 0 or 0,2-3{{ end -}}
{{- else if ne $rule.format "path" -}}
{{- $found := include "kvstore.setting.number" (list $rule.format $text) -}}
{{- $number := float64 $found -}}
{{- if or (not $found) (not (or $number $rule.zero)) (and $rule.max (gt $number $rule.max)) -}}
{{- $kinds := dict "size" "a size such as 4GiB" "duration" "a duration such as 500ms or 10m" "count" "a whole number" "fraction" "a fraction such as 0.25" -}}
{{- get $kinds $rule.format }}{{ if not $rule.zero }}, over 0{{ end -}}
{{- with $rule.max }}, at most {{ int64 . }}{{ get (dict "size" " bytes" "duration" " seconds") $rule.format }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Takes a setting's name, its rule and its value. */}}
{{- define "kvstore.setting.check" -}}
{{- $value := last . -}}
{{- if kindIs "map" $value }}{{ fail (printf "config.%s must be a single value, not a map" (first .)) }}{{ end -}}
{{- with include "kvstore.setting.expected" (list (index . 1) (include "kvstore.setting.text" $value)) -}}
{{- fail (printf "config.%s must be %s, not %s" (first $) . (toJson $value)) -}}
{{- end -}}
{{- end }}

{{/* The same for a map by tenant. A bad key is not quoted, since it may be a tenant's salt. */}}
{{- define "kvstore.setting.checkShares" -}}
{{- $name := first . -}}
{{- if not (kindIs "map" (last .)) -}}
{{- fail (printf "config.%s must be a map from tenants' ids to fractions" $name) -}}
{{- end -}}
{{- $seen := list -}}
{{- range $tenant, $share := last . -}}
{{- if not (kindIs "invalid" $share) -}}
{{- if not (regexMatch `^([0-9a-f]{16}|none|unknown)$` (lower $tenant)) -}}
{{- fail (printf "config.%s has a key that is not a tenant's id: give 16 hex digits, in quotes so that YAML reads no number" $name) -}}
{{- end -}}
{{- if has (lower $tenant) $seen }}{{ fail (printf "config.%s names %s twice" $name $tenant) }}{{ end -}}
{{- $seen = append $seen (lower $tenant) -}}
{{- include "kvstore.setting.check" (list (print $name "." $tenant) (index $ 1) $share) -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "kvstore.settings.check" -}}
{{- $known := .Files.Get "files/settings.yaml" | fromYaml -}}
{{- $arena := mulf (include "kvstore.mebibytes" .Values.hostMemory) 1048576 -}}
{{- range $name, $value := .Values.config -}}
{{- $rule := get $known.service $name -}}
{{- $text := include "kvstore.setting.text" $value -}}
{{- if kindIs "invalid" $value -}}
{{- /* Null is how Helm's users remove a value. It is left out of the file. */ -}}
{{- else if hasKey $known.chart $name -}}
{{- fail (printf "the chart sets config.%s itself: use the value %s" $name (get $known.chart $name)) -}}
{{- else if has $name $known.engine -}}
{{- if $text -}}
{{- fail (printf "config.%s is an engine's setting, which the service ignores: remove it, or empty it with `--set config.%s=`. Give it to the engines as KVSTORE_%s in vllm.env or sglang.env, or in their args if they have a flag for it" $name $name (upper $name)) -}}
{{- end -}}
{{- else if not $rule -}}
{{- fail (printf "config.%s is not a setting: config takes %s. If your image is newer than the chart, put KVSTORE_%s in env" $name (keys $known.service | sortAlpha | join ", ") (upper $name)) -}}
{{- else if not $text -}}
{{- else if $rule.byTenant -}}
{{- include "kvstore.setting.checkShares" (list $name $rule $value) -}}
{{- else -}}
{{- include "kvstore.setting.check" (list $name $rule $value) -}}
{{- if and $rule.withinArena (gt (include "kvstore.setting.number" (list "size" $text) | float64) $arena) -}}
{{- fail (printf "config.%s is %s, which is over hostMemory, %s" $name $text $.Values.hostMemory) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end }}
