# shellcheck shell=bash
# What the test node and the test cluster both do to keep their namespaces apart from the machine.

# Prints the folder in each cgroup hierarchy below which a node gets its own.
parent_cgroups() {
  local controllers path
  if [[ -f /sys/fs/cgroup/cgroup.controllers ]]; then
    # Only the root may both hold processes and hand controllers down.
    echo /sys/fs/cgroup
    return
  fi
  while IFS=: read -r _ controllers path; do
    controllers=${controllers#name=}
    [[ ! -d /sys/fs/cgroup/${controllers:=unified} ]] && continue
    # A container may be shown its own cgroup as the hierarchy's root.
    [[ -d /sys/fs/cgroup/$controllers$path ]] || path=/
    echo "/sys/fs/cgroup/$controllers${path%/}"
  done </proc/self/cgroup
}

# In cgroup v1 a new cpuset is empty and takes no process. In v2 it inherits, and may not even have these files.
make_cgroup() {
  [[ ! -d $1 ]] || return 0
  mkdir "$1" || return 1
  [[ ! -f $1/cgroup.clone_children || ! -f $1/cpuset.mems ]] || cp "$1"/../cpuset.{cpus,mems} "$1/"
}

# each_cgroup SUFFIX COMMAND...: runs the command for the folder of that name in each hierarchy that $dir/cgroups lists.
each_cgroup() {
  local group failed=0
  # shellcheck disable=SC2154 # its callers set it
  while read -r group; do "${@:2}" "$group$1" || failed=1; done <"$dir/cgroups"
  return $failed
}

# It kills by no list of PIDs: by then, one may be a stranger's.
remove_cgroup() {
  [[ -d $1 ]] || return 0
  # A task frozen by cgroup v1 outlives SIGKILL.
  find "$1" -name freezer.state -exec sh -c 'for state; do echo THAWED >"$state"; done' _ {} +
  [[ ! -f $1/cgroup.kill ]] || echo 1 >"$1/cgroup.kill"
  find "$1" -depth -type d -delete
}

# With cgroup v2 alone, the machine's systemd hands a controller down from the root only while a unit asks for it.
# This sets `with_controllers` to the words that run a command as such a unit.
# shellcheck disable=SC2034 # its callers read it
ask_for_controllers() {
  with_controllers=()
  [[ ! -f /sys/fs/cgroup/cgroup.controllers || ! -d /run/systemd/system ]] ||
    with_controllers=(systemd-run --quiet --scope --property Delegate=yes)
}

# mount_cgroups ONLY_V2: mounts the machine's hierarchies afresh, so that each shows the node's cgroup as its root.
mount_cgroups() {
  local hierarchies path type options controller
  hierarchies=$(awk '$2 ~ "^/sys/fs/cgroup" && $3 ~ /^cgroup/ { print $2, $3, $4 }' /proc/mounts)
  [[ -z $1 ]] || hierarchies="/sys/fs/cgroup cgroup2 rw"
  umount -R /sys
  mount -t sysfs -o ro sysfs /sys
  [[ $hierarchies == "/sys/fs/cgroup "* ]] || mount -t tmpfs tmpfs /sys/fs/cgroup
  while read -r path type options; do
    mkdir -p "$path"
    mount -t "$type" -o "${options/,release_agent=*,/,}" "$type" "$path"
    if [[ $path == *,* ]]; then
      for controller in $(tr , ' ' <<<"${path##*/}"); do ln -s "${path##*/}" "/sys/fs/cgroup/$controller"; done
    fi
  done <<<"$hierarchies"
}

# systemd and the kubelet write machine-wide settings. Only the network's stay writable, and those that the kubelet
# insists on get stand-ins in /run.
protect_sysctls() {
  local name
  mount --bind /proc/sys/net /proc/sys/net
  mount --rbind /proc/sys /proc/sys
  mount -o remount,bind,ro /proc/sys
  for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    [[ -f /proc/sys/$name ]] || continue
    cat "/proc/sys/$name" >"/run/sysctl.${name##*/}"
    mount --bind "/run/sysctl.${name##*/}" "/proc/sys/$name"
  done
}

# Replaces /dev, where systemd would make links and take the console.
private_dev() {
  mkdir /run/dev && mount -t tmpfs -o mode=755 tmpfs /run/dev
  cp -a /dev/{null,zero,full,random,urandom,tty} /run/dev/
  mkdir /run/dev/pts && mount -t devpts -o newinstance,ptmxmode=666 devpts /run/dev/pts
  ln -s pts/ptmx /proc/self/fd /run/dev/
  ln -s null /run/dev/kmsg
  mount --move /run/dev /dev
}

# only_these_units SYSTEM LOCAL EMPTY: none of the machine's own services may start in a node.
only_these_units() {
  local path
  cp "${BASH_SOURCE[0]%/*}"/units/* "$1/"
  ln -sf multi-user.target "$1/default.target"
  mount --bind "$1" /usr/lib/systemd/system
  mount --bind "$2" /etc/systemd/system
  for path in {/usr,/usr/local}/lib/systemd/system-generators /usr/local/lib/systemd/system; do
    [[ ! -d $path ]] || mount --bind "$3" "$path"
  done
}
