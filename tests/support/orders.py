"""Plays a small scenario in every order in which its events can happen."""


def every_order(begin):
    """Yield each way in which `begin()` can end. Its `moves()` lists what may happen next."""
    paths = [()]
    while paths:
        world, path = begin(), paths.pop()
        for choice in path:
            world.moves()[choice]()
        while moves := world.moves():
            paths += [(*path, choice) for choice in range(1, len(moves))]
            path += (0,)
            moves[0]()
        yield world
