"""RoundGraphs on a `distributed` cluster."""
