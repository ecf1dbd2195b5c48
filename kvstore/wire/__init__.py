"""What crosses between a worker and a server, and how it is secured."""
