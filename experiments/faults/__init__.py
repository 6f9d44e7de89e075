"""Real faults, from which a run must recover: kills, full disks and unusable home folders."""
