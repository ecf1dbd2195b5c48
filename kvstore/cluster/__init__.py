"""How a worker finds its rank and its servers, and starts a server where there is none."""
