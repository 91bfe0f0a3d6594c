//! The call path between the kubelet and the runtime.
