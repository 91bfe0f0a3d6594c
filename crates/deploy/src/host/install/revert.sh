#!/bin/sh
# Run by cri-janitor-revert.timer while an installation is unconfirmed. If the node is not healthy in time, this
# undoes what the installation changed, as copies.rs recorded it. It must work when the new binary does not.
set -u
export LC_ALL=C
binary=$1 seconds=$2
state=/var/lib/cri-janitor/install
undo=$state/undo reverting=$state/reverting

if [ ! -d "$reverting" ]; then
  [ -d "$undo" ] || exit 0
  complaint=$(timeout -k 5 "$((seconds + 30))" "$binary" await-healthy --timeout "${seconds}s" 2>&1) && exit 0
  status=$?
  # Whoever renames the folder first decides: this script, or the installer when it confirms.
  if mv -T "$undo" "$reverting" 2>/dev/null; then
    printf '%s\n' "${complaint:-$binary ended with status $status}" >"$reverting/reason"
  fi
  [ -d "$reverting" ] || exit 0
fi
echo "Reverting the installation: $(cat "$reverting/reason")"
listen=$(cat "$reverting/listen" 2>/dev/null) || listen=/run/cri-janitor/cri.sock
unit=$(cat "$reverting/unit" 2>/dev/null) || unit=kubelet.service
rm -f "$reverting/blocked"

# same FILE FILE: whether both have the same bytes, or both are missing.
same() {
  if [ -e "$1" ] && [ -e "$2" ]; then
    one=$(sha256sum <"$1") && other=$(sha256sum <"$2") && [ "$one" = "$other" ]
  else
    [ ! -e "$1" ] && [ ! -e "$2" ]
  fi
}

commit() { sync "$path.reverting" && mv -f "$path.reverting" "$path" && sync "${path%/*}"; }

undo_file() {
  rm -f "$path.reverting"
  if [ -e "$1.sed" ] && ! same "$path" "$1.written"; then
    same "$path" "$1.saved" && return
    echo "$path was changed since the installation, and keeps that change"
    [ -e "$path" ] && [ -s "$1.sed" ] || return 0
    cp -p "$path" "$path.reverting" && sed -f "$1.sed" "$path" >"$path.reverting" && commit
  elif [ -e "$1.saved" ]; then
    # A link needs no space on a full disk.
    { cp -p "$1.saved" "$path.reverting" || ln -f "$1.saved" "$path.reverting"; } && commit
  else
    rm -f "$path"
  fi
}

# undo_files own|kubelet
undo_files() {
  outcome=0
  for entry in "$reverting"/*.path; do
    [ -e "$entry" ] || continue
    path=$(cat "$entry") || return 1
    case $path in */zz-cri-janitor.yaml) owner=kubelet ;; *cri-janitor*) owner=own ;; *) owner=kubelet ;; esac
    [ "$owner" != "$1" ] || undo_file "${entry%.path}" || outcome=1
  done
  return "$outcome"
}

# The timer will try again.
block() {
  echo "The proxy stays, because $1" | tee "$reverting/blocked"
  exit 1
}

names_proxy() { printf '%s\n' "$1" | sed '/^[[:space:]]*[#;]/d; s/ #.*//' | grep -qF "$listen"; }

# inspect PLACE TEXT [DEPTH]: blocks if the text names the proxy, or an environment or config file in it does.
inspect() {
  ! names_proxy "$2" || block "$1 points the kubelet at the proxy. Take $listen out there"
  [ "${3:-0}" -lt 3 ] || return 0
  # The shell expands an EnvironmentFile's wildcards.
  for file in $(printf '%s\n' "$2" | grep -v '^[[:space:]]*[#;]' |
    grep -oE -e "(EnvironmentFiles?=-?|--config([-_]dir)?[= ])/[^ \"']*" | sed 's|^[^/]*||'); do
    inspect_file "$file" "$((${3:-0} + 1))"
  done
}

inspect_file() {
  if [ -d "$1" ]; then
    found=$(find "$1/" -name '*.conf' ! -type d) || block "$1 cannot be read"
    for file in $found; do inspect_file "$file" "$2"; done
  elif [ -e "$1" ]; then
    text=$(cat "$1") || block "$1 cannot be read"
    inspect "$1" "$text" "$2"
  fi
}

kubelet_command() {
  pid=$(systemctl show --property=MainPID --value "$unit") && tr '\0' ' ' <"/proc/$pid/cmdline"
} 2>/dev/null

ensure_kubelet_can_leave() {
  loaded=$(systemctl show --property=ExecStart,Environment,EnvironmentFiles "$unit") ||
    block "systemd does not say how the kubelet is started"
  inspect "$unit" "$loaded
$(systemctl cat "$unit" 2>/dev/null)"
  for each in /var/lib/kubelet/kubeadm-flags.env /var/lib/kubelet/config.yaml /etc/default/kubelet \
    /etc/sysconfig/kubelet /etc/rancher/*/config.yaml /etc/rancher/*/config.yaml.d/*; do
    inspect_file "$each" 1
  done
  [ -e "$reverting/kubelet" ] || inspect "the running kubelet's command line" "$(kubelet_command)"
}

restart_kubelet() {
  [ -e "$reverting/kubelet" ] || return 0
  systemctl restart "$unit"
  # Not again at every later try, unless its files are still to be undone.
  [ -n "$failed" ] || rm -f "$reverting/kubelet"
}

# A wrapper can add a flag that no file shows.
restarted_kubelet_names_proxy() {
  for _ in $(seq 100); do
    running=$(kubelet_command)
    names_proxy "$running" && return 0
    case ${running%% *} in kubelet | */kubelet) return 1 ;; esac
    sleep 0.02
  done
  return 1
}

failed=
undo_files kubelet || failed=yes
# One of them may be part of its unit.
[ ! -e "$reverting/kubelet" ] || systemctl daemon-reload
if [ ! -e "$reverting/was-running" ]; then
  [ -z "$failed" ] || block "the kubelet's files cannot be written"
  ensure_kubelet_can_leave
  systemctl stop cri-janitor.socket cri-janitor.service
  timeout -k 5 15 "$binary" restore-parked || echo "Parked volumes stay where they are"
fi
[ -e "$reverting/was-enabled" ] || systemctl --quiet disable cri-janitor.service cri-janitor.socket
if [ ! -e "$reverting/was-running" ] && [ -e "$reverting/kubelet" ]; then
  restart_kubelet
  if restarted_kubelet_names_proxy; then
    systemctl --quiet enable --now cri-janitor.socket cri-janitor.service
    block "the running kubelet's command line points it at the proxy. Take $listen out there, and restart it"
  fi
fi
undo_files own || failed=yes

systemctl daemon-reload
# The old version must not be blamed for the new one's crashes.
rm -f /run/cri-janitor/service.json
# The saved copy is of the config that was just undone. Where an install record stays, it shows that there was a file.
rm -f /var/lib/cri-janitor/last-config.json /var/lib/cri-janitor/last-config.stale
rm -f /var/lib/cri-janitor/had-config /run/cri-janitor/had-config
# Not before the old files are back: while the socket listens, any call starts whichever binary is on the disk.
[ ! -e "$reverting/was-running" ] || systemctl restart cri-janitor.service
restart_kubelet
# The timer will try again.
[ -z "$failed" ] || exit 1

mv -f "$reverting/reason" "$state/reverted"
# The list goes first: without its copy, an entry would mean that the file is to be removed.
rm -f "$reverting"/*.path
rm -f "$reverting"/* "$reverting"/.*.draft
rmdir "$reverting"
systemctl --quiet disable --now cri-janitor-revert.timer
rm -f /etc/systemd/system/cri-janitor-revert.timer /etc/systemd/system/cri-janitor-revert.service "$0"
systemctl daemon-reload
