"""`dist_allreduce`: no server. Each worker holds every key, and all make the same updates."""
