apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: "@API@"}
nodeRegistration:
  name: "@NODE@"
  criSocket: unix:///run/containerd/containerd.sock
  taints: []
  kubeletExtraArgs: [{name: node-ip, value: "@ADDRESS@"}]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: "@VERSION@"
controlPlaneEndpoint: "@API@:6443"
certificatesDir: "@PKI@"
encryptionAlgorithm: ECDSA-P256
networking: {serviceSubnet: 10.96.0.0/24}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
resolvConf: ""
makeIPTablesUtilChains: false
volumePluginDir: /var/lib/kubelet/flexvolume
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
featureGates: {KubeletInUserNamespace: true}
