#!/bin/sh
# Run by cri-janitor-revert.timer while an installation is unconfirmed. If the node is not healthy in time, this
# puts back every file that the installation changed. It must work when the new binary does not.
set -u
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

if [ ! -e "$reverting/was-running" ]; then
  systemctl stop cri-janitor.socket cri-janitor.service
  timeout -k 5 15 "$binary" restore-parked || echo "Parked volumes stay where they are"
fi
[ -e "$reverting/was-enabled" ] || systemctl --quiet disable cri-janitor.service cri-janitor.socket

failed=
for entry in "$reverting"/*.path; do
  [ -e "$entry" ] || continue
  path=$(cat "$entry") saved=${entry%.path}.saved
  if [ -e "$saved" ]; then
    # A link needs no space on a full disk.
    { cp -p "$saved" "$path.reverting" || ln -f "$saved" "$path.reverting"; } &&
      sync "$path.reverting" && mv -f "$path.reverting" "$path" && sync "${path%/*}"
  else
    rm -f "$path"
  fi || failed=yes
done

systemctl daemon-reload
# The old version must not be blamed for the new one's crashes.
rm -f /run/cri-janitor/service.json
# Not before the old files are back: while the socket listens, any call starts whichever binary is on the disk.
[ ! -e "$reverting/was-running" ] || systemctl restart cri-janitor.service
[ ! -e "$reverting/kubelet" ] || systemctl restart kubelet.service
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
