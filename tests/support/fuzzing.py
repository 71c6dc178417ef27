"""Random damage to valid inputs. CI tries a fixed few; `make fuzz` tries new ones for a while."""

import copy
import faulthandler
import os
import random
import re
import resource
import secrets
import time
from pathlib import Path

HANG_SECONDS, MEMORY_BYTES = 60, 2 << 30  # the most that one case may take
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 20, 21, 129, 300, 301, 2**31, 2**63, 2**64, -(2**63) - 1),
    *(0.5, 1.0, -0.0, 1e-320, 1e-40, 3e38, 1e308, 10**400, float("nan"), float("inf")),
    *("", " ", "a", "1", "true", "nan", "²", "\0", "\ud800", "寿司", "{{ a }}", "(", "{", "#"),
    *("<|im_end|>", "<think>", "a" * 3000, "object", "array", "#/$defs/a"),
    *([], [[]], [None], [0], [-1], [""], ["a", 1], [{}], {}, {"": 0}, {"5": 1}, {"²": 1}),
]
ODD_BYTES = [
    *(bytes([x]) for x in b'{}[]",:\\ \r\n\0\x1a\xff\x80'),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"\xed\xa0\x80", b"[" * 2000, b"9" * 5000),
]


def chances(fixed_count):
    """A source of randomness for each case. A failure's output names its seed."""
    if seconds := float(os.environ.get("FUZZ_SECONDS", 0)):
        seeds = _until(time.monotonic() + seconds)
    else:
        seeds = range(fixed_count)
    count, seed, limits = 0, None, resource.getrlimit(resource.RLIMIT_DATA)
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY_BYTES, limits[1]))
    try:
        for seed in seeds:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=2)
            yield random.Random(seed)
            count += 1
    finally:
        faulthandler.cancel_dump_traceback_later()
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        print(f"{count} cases passed; the last seed was {seed}")


def _until(deadline):
    while time.monotonic() < deadline:
        yield secrets.randbits(48)


def places_in(value):
    """Each (container, key), at any depth."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def damage_value(chance, samples):
    """One of the samples, with values dropped, wrapped, made odd or taken from another."""
    value = copy.deepcopy(chance.choice(samples))
    for _ in range(chance.choice([1, 1, 2, 3])):
        if not (places := list(places_in(value))):
            break
        container, key = chance.choice(places)
        donor, donated = chance.choice(list(places_in(samples)))
        match chance.choice(["drop", "wrap", "odd", "odd", "odd", "replace", "add"]):
            case "drop":
                del container[key]
            case "wrap":
                container[key] = [container[key]] * chance.choice([1, 2])
            case "odd":
                container[key] = copy.deepcopy(chance.choice(ODD_VALUES))
            case "add" if isinstance(container, dict):
                container[str(donated)] = copy.deepcopy(donor[donated])
            case _:
                container[key] = copy.deepcopy(donor[donated])
    return value


def damage_bytes(chance, data):
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = (chance.randrange(len(data) + 1) for _ in range(2))
        inserted = chance.choice([b"", chance.choice(ODD_BYTES), data[other : other + 40]])
        data = data[:at] + inserted + data[at + chance.choice([0, 0, 1, 9, len(data)]) :]
    return data


def overwrite(chance, data, within):
    """Binary data with a few fields replaced at places in a range, or with its end cut off."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, size = chance.choice(within), chance.choice([1, 1, 4, 8])
        number = chance.choice(
            [0, 1, 2, 3, 255, 2**31 - 1, 2**32, 2**63, -1, chance.getrandbits(64)]
        )
        data[at : at + size] = (number % 256**size).to_bytes(size, "little")
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.1 else data)
