"""Seeing inside servers and jobs: `status`, `doctor`, `bench`, metrics and the timeline."""
