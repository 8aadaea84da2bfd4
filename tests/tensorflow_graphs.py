"""Encodes GraphDefs that TensorFlow would never write."""


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, *parts):
    if parts and isinstance(parts[0], int):
        return varint(number << 3) + varint(parts[0])
    payload = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def node(name, op, *inputs, at=1, **attributes):
    entries = [field(5, field(1, key), field(2, value)) for key, value in attributes.items()]
    return field(at, field(1, name), field(2, op), *(field(3, each) for each in inputs), *entries)


def shape(*sizes):
    return b"".join(field(2, field(1, size)) for size in sizes)


def constant(name, *sizes):
    return node(name, "Const", value=field(8, field(1, 1), field(2, shape(*sizes))))


def function(name, callee, calls):
    """Calls `callee` so many times in a row."""
    signature = field(1, field(1, name), field(2, field(1, "a")), field(3, field(1, "r")))
    nodes = [node(f"n{i}", callee, f"n{i - 1}:r:0" if i else "a", at=3) for i in range(calls)]
    return field(1, signature, *nodes, field(4, field(1, "r"), field(2, f"n{calls - 1}:r:0")))


X = node("x", "Placeholder", dtype=field(6, 1), shape=field(7, shape(2)))
