//! Putting the proxy on a node and on a node pool.
