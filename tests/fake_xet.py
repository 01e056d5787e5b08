"""Puts files together again from what the real hf_xet client uploads: xorbs of chunks, and shards that list them."""

import hashlib
import struct

_RECORD_BYTES = 48
_HAS_VERIFICATION, _HAS_SHA256 = 1 << 31, 1 << 30


def _hex(raw):
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", raw))


class XetStorage:
    def __init__(self):
        self.xorbs, self.files, self.by_sha256 = {}, {}, {}

    def add_xorb(self, name, body):
        chunks, at = [], 0
        while at < len(body) and not body.startswith(b"XETBLOB", at):
            size = int.from_bytes(body[at + 1 : at + 4], "little")
            assert body[at + 4] == 0, "The client was told not to compress."
            chunks.append(body[at + 8 : at + 8 + size])
            at += 8 + size
        self.xorbs[name] = chunks
        return {"was_inserted": True}

    def add_shard(self, body):
        records = (body[at : at + _RECORD_BYTES] for at in range(_RECORD_BYTES, len(body), _RECORD_BYTES))
        for header in records:
            name, flags, count = struct.unpack("<32sII8x", header)
            if name == b"\xff" * 32:
                break
            ranges = [struct.unpack("<32s8xII", next(records)) for _ in range(count)]
            content = b"".join(chunk for xorb, start, end in ranges for chunk in self.xorbs[_hex(xorb)][start:end])
            self.files[_hex(name)] = content
            for _ in range(count if flags & _HAS_VERIFICATION else 0):
                next(records)
            if flags & _HAS_SHA256 and _hex(next(records)[:32]) == (sha256 := hashlib.sha256(content).hexdigest()):
                self.by_sha256[sha256] = content
        return {"result": 1}
