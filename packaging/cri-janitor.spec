# scripts/package defines `staged` and `packaging`. The binary is already built and stripped.
%global __os_install_post %{nil}
%global _build_id_links none
%global source_date_epoch_from_changelog 0
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
%global _buildhost localhost

Name: cri-janitor
Version: @VERSION@
Release: 1
Summary: CRI proxy that frees Kubernetes pods stuck in Terminating
License: Apache-2.0
Packager: @MAINTAINER@
AutoReqProv: no

%description
cri-janitor sits between the kubelet and its container runtime, and finishes
the teardown that they cannot, without losing data.

This package starts nothing and leaves the kubelet alone.
Run "cri-janitor install" to put the proxy in its path.

%install
cp -a %{staged}/usr %{buildroot}/
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%post -f %{packaging}/postinst

%preun -f %{packaging}/prerm

%files
/usr/bin/cri-janitor
/usr/lib/systemd/system/cri-janitor.service
/usr/lib/systemd/system/cri-janitor.socket
/usr/share/bash-completion/completions/cri-janitor
/usr/share/fish/vendor_completions.d/cri-janitor.fish
/usr/share/zsh/site-functions/_cri-janitor
%dir /usr/share/doc/cri-janitor
%license /usr/share/doc/cri-janitor/copyright
%doc /usr/share/man/man1/*
