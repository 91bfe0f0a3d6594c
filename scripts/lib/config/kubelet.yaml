apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: "@DRIVER@"
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
maxOpenFiles: @FILES@
resolvConf: ""
volumeStatsAggPeriod: 10s
staticPodPath: /etc/kubernetes/manifests
volumePluginDir: /var/lib/kubelet/flexvolume
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
