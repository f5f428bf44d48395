"""The administrator's TrafficPolicies and GlobalTrafficPolicies."""
