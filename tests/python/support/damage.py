"""Ways to damage a file, bytewise and by its structure. Each takes hypothesis' `draw` first."""

import ast
import io
import json
import zipfile
import zlib
from contextlib import suppress

import numpy as np
from hypothesis import strategies as st

SIZES = [0, 1, 2, 3, 7, 8, 32, 64, 65, 255, 2**16, 10**8, 2**31 - 1, 2**31, 2**32, 2**40, 2**62]
INTEGERS = [*SIZES, -1, -2, -(2**31), 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-40, 3e38, float("inf"), float("nan")]
TEXTS = ["", "x", "é\n", "\0", "..", "../x", "/", "re:(", "9" * 5000, "int8", "float64", "F32"]
ODD = [
    *INTEGERS,
    *FLOATS,
    *TEXTS,
    *(None, True, False, 2**64, 10**400, "\ud800", [], [[]], [None], ["x"], [1] * 65),
    *([0, 2**62], [2**40, 0], [2**31, 2**31], {}, {"": {}}, {"x": 1}),
]


def pick(draw, options):
    return options[draw(st.integers(0, len(options) - 1))]


def bytewise(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        # Headers are at either end.
        start, stop = pick(draw, [(0, len(data)), (0, 160), (len(data) - 160, len(data))])
        at = draw(st.integers(max(start, 0), min(stop, len(data))))
        width = pick(draw, [1, 2, 4, 8])
        match pick(draw, ["flip", "flip", "number", "number", "write", "insert", "drop", "cut"]):
            case "flip" if at < len(data):
                data[at] ^= 1 << draw(st.integers(0, 7))
            case "number":
                data[at : at + width] = (pick(draw, INTEGERS) % 256**width).to_bytes(
                    width, "little"
                )
            case "write":
                data[at : at + width] = draw(st.binary(min_size=width, max_size=width))
            case "insert":
                data[at:at] = draw(st.binary(min_size=1, max_size=8))
            case "drop":
                del data[at : at + width]
            case "cut":
                del data[at:]
    return bytes(data)


def _places(value, path=()):
    yield path, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(item, (*path, key))


def _replaced(value, path, new):
    """A copy with the list `new` in place of the item at `path`."""
    key, *rest = path
    if rest:
        new = [_replaced(value[key], rest, new)]
    if not isinstance(value, dict):
        return type(value)([*value[:key], *new, *value[key + 1 :]])
    others = {name: item for name, item in value.items() if name != key}
    return {**value, **dict(zip([key, f"{key}x"], new, strict=False))} if new else others


def _near(draw, value):
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            return json.dumps(tree(draw, json.loads(value)))
    if isinstance(value, str):
        return bytewise(draw, value.encode(errors="replace")).decode(errors="replace")
    if isinstance(value, int):
        return pick(draw, [value + 1, value - 1, value * 2, -value, str(value), *SIZES])
    if hasattr(value, "reshape"):
        flat = value.reshape(-1)
        cast = value.astype(float) if isinstance(value, np.ndarray) else value.double()
        return pick(draw, [flat, flat[1:], flat[:0], flat[::2], value[None], cast, value != 0])
    return [value]


def tree(draw, value):
    """Change the type, size or presence of members of nested dicts and lists."""
    for _ in range(pick(draw, [1, 1, 2, 3])):
        places = list(_places(value))
        path, old = pick(draw, places[::-1])
        match pick(draw, ["odd", "odd", "near", "near", "near", "other", "drop", "twice"]):
            case "odd":
                new = [pick(draw, ODD)]
            case "near":
                new = [_near(draw, old)]
            case "other":
                new = [pick(draw, places)[1]]
            case how:
                new = [old, old] if how == "twice" else []
        value = _replaced(value, path, new) if path else next(iter(new), {})
    return value


def json_text(draw, data):
    return json.dumps(tree(draw, json.loads(data))).encode()


def safetensors_header(draw, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if "__metadata__" in header and draw(st.booleans()):
        key = pick(draw, sorted(header["__metadata__"], key=lambda key: "version" in key))
        header["__metadata__"][key] = _near(draw, header["__metadata__"][key])
    else:
        header = tree(draw, header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def npy_header(draw, data):
    end = 10 + int.from_bytes(data[8:10], "little")
    header = ast.literal_eval(data[10:end].decode())
    if draw(st.booleans()):
        header = tree(draw, header)
    else:
        kinds = ["O", "V0", "V4", "U0", "S0", "U1", "M8[s]", "g", "c8", "2f4", "0f4", "T", "?", []]
        header["descr"] = pick(draw, [*kinds, [("a", ">f2"), ("b", "<f2")], ("<f2", (2,))])
        header["shape"] = pick(draw, [header["shape"], (), (True,), (2**40,), (0, 2**62)])
    text = ascii(header).encode()[:60000] + b"\n"
    return data[:8] + len(text).to_bytes(2, "little") + text + data[end:]


def zip_member(*ways):
    """Damage inside an archive, whose checksums then agree."""

    def apply(draw, data):
        result = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
            chosen = pick(draw, old.infolist()[:1] * 4 + old.infolist())
            for member in old.infolist():
                content = old.read(member)
                new.writestr(
                    member, pick(draw, ways)(draw, content) if member is chosen else content
                )
        return result.getvalue()

    return apply


def resealed_graph(draw, data):
    """Damage inside an int8 model, whose size and checksum then agree."""
    body = bytearray(bytewise(draw, data[:-4]))
    body[16:24] = (len(body) + 4).to_bytes(8, "little")
    return bytes(body) + zlib.crc32(body).to_bytes(4, "little")


def fields(spans):
    """Put an extreme number in one of the fields, each an offset and a width."""

    def apply(draw, data):
        for _ in range(pick(draw, [1, 1, 2])):
            at, width = pick(draw, spans)
            number = draw(st.sampled_from(INTEGERS) | st.integers(0, 42)) % 256**width
            data = data[:at] + number.to_bytes(width, "little") + data[at + width :]
        return data

    return apply


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(inner)


def protobuf(draw, model):
    """Change fields of an ONNX model in place."""
    for _ in range(pick(draw, [1, 1, 2, 3])):
        message = pick(draw, list(_messages(model))[::-1])
        present = [field for field, _ in message.ListFields()]
        field = pick(draw, present * 8 + list(message.DESCRIPTOR.fields))
        old = getattr(message, field.name)
        repeated = hasattr(old, "append")
        if field.type == field.TYPE_STRING:
            nodes = model.graph.node
            options = TEXTS + [name for n in nodes for name in (n.op_type, *n.input, *n.output)]
        elif field.type == field.TYPE_BYTES:
            numbers = [np.int64(n).tobytes() for n in INTEGERS] + [
                np.float32(x).tobytes() for x in FLOATS
            ]
            own = b"" if repeated else old
            options = [b"", b"\xff", own[1:], own * 2]
            options += [new + own[len(new) :] for new in numbers]
            options += [own[: -len(new)] + new for new in numbers]
        else:
            is_float = field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE)
            options = FLOATS if is_float else INTEGERS + list(range(27))
        how = pick(draw, ["set", "set", "set", "add", "drop"])
        with suppress(TypeError, ValueError):  # protobuf refuses what a field cannot hold.
            if not repeated and (how == "drop" or field.message_type is not None):
                message.ClearField(field.name)
            elif not repeated:
                setattr(message, field.name, pick(draw, options))
            elif how == "add" or not old:
                old.append(pick(draw, list(old) if old and field.message_type else options))
            elif how == "drop" or field.message_type is not None:
                del old[pick(draw, range(len(old)))]
            else:
                old[pick(draw, range(len(old)))] = pick(draw, options)
