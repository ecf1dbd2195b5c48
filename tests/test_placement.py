import random
from fractions import Fraction
from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest

from kvstore.errors import ArgumentTypeError, InvalidArgumentError, LimitError
from kvstore.placement import Placement, by_memory, even


def loads(placement, capacities, layers, input=0, output=0):
    """Bytes on each device, found only by asking where each layer is."""
    held = dict.fromkeys(capacities, 0)
    for layer, size in [("input", input), *enumerate(layers), ("output", output)]:
        held[placement.device_of(layer)] += size
    return list(held.values())


def score(held, room):
    pairs = list(zip(held, room, strict=True))
    return max(Fraction(*pair) for pair in pairs), sum(Fraction(a * a, b) for a, b in pairs)


def every_split(sizes, parts):
    for cuts in combinations_with_replacement(range(len(sizes) + 1), parts - 1):
        yield [sum(sizes[start:stop]) for start, stop in pairwise([0, *cuts, len(sizes)])]


def test_even_gives_the_remainder_to_the_first_devices():
    placement = even(["a", "b", "c"], 8)
    assert placement.stages == (("a", 3), ("b", 3), ("c", 2))
    assert "".join(map(placement.device_of, range(8))) == "aaabbbcc"
    assert (placement.device_of("input"), placement.device_of("output")) == ("a", "c")


def test_even_leaves_out_spare_devices():
    assert even(range(5), np.int64(2)).devices == (0, 1)
    assert even(range(5), 2).device_of("output") == 1
    assert even(range(5), 0).stages == ((0, 0),)


def test_a_stage_of_no_layers_gives_an_end_a_device_to_itself():
    placement = Placement([("in", 0), ("a", 2), ("b", 1), ("a", 1), ("out", 0)])
    layers = ["input", 0, 1, 2, 3, " Output"]
    assert [placement.device_of(layer) for layer in layers] == ["in", "a", "a", "b", "a", "out"]
    assert placement.devices == ("in", "a", "b", "out")
    assert placement.num_layers == 4
    assert Placement(placement.stages) == placement


def test_keys_follow_their_layers():
    placement = even(["a", "b"], 2, tied=True)
    layers = {"embed": "input", "w1": 1, 7: 0, "head": "output"}
    assert placement.of_keys(layers) == {"embed": "a", "w1": "b", 7: "a", "head": "a"}


def test_by_memory_matches_exhaustive_search():
    rng = random.Random(0)
    fitted = refused = 0
    for _ in range(800):
        room = [rng.randint(1, 60) for _ in range(rng.randint(1, 4))]
        layers = [rng.randint(0, 15) for _ in range(rng.randint(0, 9))]
        first, last = (rng.choice([0, rng.randint(1, 20)]) for _ in range(2))
        tied = rng.random() < 0.3
        sizes = [first + last, *layers] if tied else [first, *layers, last]
        best = min(score(split, room) for split in every_split(sizes, len(room)))
        capacities = dict(enumerate(room))
        if best[0] > 1:
            refused += 1
            with pytest.raises(LimitError):
                by_memory(capacities, layers, input=first, output=last, tied=tied)
        else:
            fitted += 1
            placement = by_memory(capacities, layers, input=first, output=last, tied=tied)
            assert placement.num_layers == len(layers)
            assert list(placement.devices) == sorted(placement.devices)
            assert score(loads(placement, capacities, layers, first, last), room) == best
    assert fitted > 300 and refused > 100


def test_the_rest_is_balanced_behind_one_huge_layer():
    capacities = dict.fromkeys(range(64), 10**12)
    placement = by_memory(capacities, [10**12] + [10**6] * (63 * 160))
    assert [stage.num_layers for stage in placement.stages] == [1] + [160] * 63


def test_equal_layers_on_equal_devices_are_placed_evenly():
    for count in range(12):
        assert by_memory(dict.fromkeys("abcd", 16e9), [1000] * count) == even(list("abcd"), count)


def test_shares_that_a_float_cannot_tell_apart_are_compared_exactly():
    big = 2**58
    assert by_memory({"a": big, "b": big + 1}, [big - 5]).devices == ("b",)


def test_a_device_too_small_for_anything_is_left_out():
    capacities = {"tiny": 1, "a": 100, "full": 0, "b": 100}
    assert by_memory(capacities, np.array([30, 30])).stages == (("a", 1), ("b", 1))


def test_a_tied_output_counts_on_the_device_of_the_input():
    placement = by_memory({"a": 100, "b": 100}, [10] * 6, input=30, output=10, tied=True)
    assert placement.stages == (("a", 1), ("b", 5))
    assert placement.device_of("output") == "a"


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([1, 11], "11 bytes for layer 1 are more than the largest device's 10"),
        ([7, 7, 7], "needs 21 bytes, and the devices hold 20"),
        ([6, 6, 6], "no room is left for layer 2"),
    ],
)
def test_a_model_that_does_not_fit_is_told_why(layers, cause):
    with pytest.raises(LimitError, match=cause):
        by_memory({"a": 10, "b": 10}, layers)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: even([], 3), InvalidArgumentError, "at least one device"),
        (lambda: even("cuda:0", 3), ArgumentTypeError, "list of devices"),
        (lambda: even(["a"], -1), InvalidArgumentError, "0 or more"),
        (lambda: even(["a"], 2).device_of(2), InvalidArgumentError, "below 2, got 2"),
        (lambda: even(["a"], 2).device_of("head"), InvalidArgumentError, "got 'head'"),
        (lambda: Placement([]), InvalidArgumentError, "at least one stage"),
        (lambda: by_memory({}, [1]), InvalidArgumentError, "at least one device"),
        (lambda: by_memory([8, 8], [1]), ArgumentTypeError, "pairs"),
        (lambda: by_memory([("a", 8), ("a", 8)], [1]), InvalidArgumentError, "twice"),
        (lambda: by_memory({"a": 8}, [1, float("nan")]), ArgumentTypeError, "layer 1"),
    ],
)
def test_bad_input_is_refused_by_name(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
