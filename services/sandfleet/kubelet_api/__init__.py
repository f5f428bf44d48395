"""Stands in for the kubelet of every virtual Node: logs, exec, attach and port-forward."""
