"""Independent random streams, all derived from an agent's one seed."""

import hashlib


def derive_seed(seed: int, *labels: str | int) -> int:
    """A 31-bit seed for one purpose. Hashing keeps neighbouring seeds' streams apart."""
    digest = hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1
