"""Random graphs with work to skip, and near misses whose work must all be done."""

from dataclasses import dataclass, field

import numpy as np
import treadle as td
from differential import Draw

LOWEST = float(np.finfo("f4").min)


@dataclass
class Sample:
    """`skips` says of some of `td.explain`'s phrases whether they must appear."""

    graph: td.Graph
    calls: list
    skips: dict
    options: dict = field(default_factory=dict)


def dense(d, x, width=None):
    k = x.shape[-1]
    return x @ td.constant(d.floats(k, width or k) / np.float32(k**0.5))


def random_mask(d, batch, length):
    """With padding on either side, holes, and rows that are all hidden or all there."""
    positions = np.arange(length)

    def row():
        count = d.int(1, length)
        return d.pick(
            positions < count,
            positions < count,
            positions >= length - count,
            d.floats(length) > 0,
            positions < 0,
            positions >= 0,
        )

    return np.array([row() for _ in range(batch)]).reshape(batch, length)


class Encoder:
    """Layers of attention over (batch, tokens, width), which they may keep in another layout."""

    def __init__(self, d, mask, heads):
        self.d, self.mask, self.heads = d, mask, heads
        self.batch, self.length = mask.shape
        self.layout = d.pick("plain", "plain", "flat", "tokens first")
        self.merges_heads = d.pick(False, True)
        self.hidden = d.pick(LOWEST, LOWEST, -1e4, -1e9, -np.inf, -3.0)
        self.spelling = d.pick("add", "add", "where", "pairs")
        self.window = d.pick(None, None, None, "causal", "band", "earlier")

    def stored(self, x):
        return {"plain": x, "flat": x.reshape(-1, x.shape[-1]), "tokens first": x.transpose(1, 0, 2)}[self.layout]

    def restored(self, x):
        if self.layout == "flat":
            return x.reshape(self.batch, self.length, x.shape[-1])
        return x if self.layout == "plain" else x.transpose(1, 0, 2)

    def masked(self, scores, is_own):
        keys = self.mask[:, None, None, :]
        sees = keys != 0
        if is_own:
            gap = td.arange(self.length)[:, None] - td.arange(self.length)
            if self.d.maybe(True, 0.3):
                scores = scores + td.constant(self.d.floats(7, self.heads))[td.clip(gap, -3, 3) + 3].transpose(2, 0, 1)
            if self.window:
                near = {"causal": gap >= 0, "band": td.abs(gap) <= 5, "earlier": gap > 0}[self.window]
                return (
                    td.where(sees & near, scores, self.hidden)
                    if self.spelling == "where"
                    else scores + td.where(sees & near, 0, np.float32(self.hidden))
                )
            if self.spelling == "pairs":
                return td.where(sees & (self.mask[:, None, :, None] != 0), scores, self.hidden)
        if self.spelling == "add" and np.isfinite(self.hidden):
            return scores + (1 - keys.astype("float32")) * self.hidden
        return td.where(sees, scores, self.hidden)

    def attend(self, queries, keys, values, is_own=True):
        def split(x):
            x = x.reshape(self.batch, x.shape[1], self.heads, x.shape[2] // self.heads).transpose(0, 2, 1, 3)
            return x.reshape(self.batch * self.heads, *x.shape[2:]) if self.merges_heads else x

        q, k, v = map(split, (queries, keys, values))
        scores = q @ (k.transpose(0, 2, 1) if self.merges_heads else k.transpose(0, 1, 3, 2)) * 0.5
        logits = self.masked(scores.reshape(self.batch, self.heads, *scores.shape[-2:]), is_own)
        mixed = td.nn.softmax(logits.reshape(scores.shape)) @ v
        return mixed.reshape(self.batch, self.heads, *mixed.shape[-2:]).transpose(0, 2, 1, 3).reshape(queries.shape)

    def layer(self, x):
        d = self.d
        x = x + dense(d, self.stored(self.attend(*(self.restored(dense(d, x)) for _ in "qkv"))))
        return td.nn.layer_norm(x + dense(d, td.tanh(dense(d, x, 12)), x.shape[-1]))


def padded_batch(seed):
    d = Draw("padding", seed)
    heads, width = d.pick((1, 4), (2, 8), (2, 8), (3, 12))
    sizes = [(d.pick(1, 2, 3, 4), d.pick(1, 4, 8, 9, 20, 70)) for _ in range(3)]
    pins = d.pick((), (), (0,), (1,), (0, 1))
    sizes = [tuple(sizes[0][axis] if axis in pins else own[axis] for axis in (0, 1)) for own in sizes]
    shape = [sizes[0][axis] if axis in pins else name for axis, name in enumerate(["batch", "length"])]
    dtype = d.pick("int64", "int64", "bool", "float32", "int32")
    tokens, mask, other = (
        td.input("x", (*shape, width)),
        td.input("mask", shape, dtype),
        td.input("other", shape, "bool"),
    )
    encoder = Encoder(d, mask, heads)

    x = tokens + td.sin(td.arange(encoder.length).astype("float32")[:, None] + td.constant(d.floats(width)))
    x = encoder.restored(encoder.layer(encoder.stored(x)))
    leak = d.maybe(d.pick("shift", "mean", "cumsum"), 0.2)
    if leak:
        x = x + {"shift": x[:, ::-1], "mean": td.mean(x, 1, keepdims=True), "cumsum": td.cumsum(x, 1) / 9}[leak]
    x = encoder.restored(encoder.layer(encoder.stored(x)))

    flags = (mask != 0).astype("float32")[:, :, None]
    last = td.maximum(td.sum(mask != 0, 1) - 1, 0)
    queries = td.broadcast_to(td.constant(d.floats(2, width)), (encoder.batch, 2, width))
    heads = {
        "masked mean": lambda: td.sum(x * flags, 1) / td.maximum(td.sum(flags, 1), 1e-9),
        "masked product": lambda: flags.transpose(0, 2, 1) @ x / 9,
        "masked maximum": lambda: td.max(td.where(flags > 0, x, -9), 1),
        "another mask": lambda: td.sum(td.where(other[:, :, None], x, 0), 1) / 9,
        "first": lambda: dense(d, x[:, 0]),
        "last": lambda: dense(d, x)[td.arange(encoder.batch), last],
        "attention": lambda: encoder.attend(queries, dense(d, x), dense(d, x), False),
        "zeros": lambda: x,
        "all": lambda: x,
        "plain mean": lambda: td.mean(x, 1),
        "nearly masked": lambda: td.sum(x * (flags + 0.25), 1) / 9,
    }
    head = d.pick(*heads)
    calls = []
    for size in sizes:
        flags_given = random_mask(d, *size).astype(dtype)
        # Masks that are not flags.
        if dtype != "bool" and d.maybe(True, 0.1):
            flags_given[0, 0] = -1
        calls.append([d.floats(*size, width), flags_given, random_mask(d, *size)])
    skips = {}
    if head in ("all", "plain mean", "nearly masked") or encoder.hidden == -3:
        skips = {"hides are skipped": False}
    elif not leak and encoder.window in (None, "band") and (1 not in pins or shape[1] > 4):
        skips = {"hides are skipped": True}
    graph = td.Graph([tokens, mask, other], {"y": heads[head]()})
    return Sample(graph, calls, skips, {"padding": "mask"} if head == "zeros" else {})


def masked_attention(seed):
    """Long enough for whole panels of keys to be hidden."""
    d = Draw("masks", seed)
    sizes = [(d.pick(1, 2, 7, 60, 130), d.pick(1, 70, 131)) for _ in range(2)]
    sizes = sizes if d.pick(False, True) else sizes[:1]
    rows, columns = ("queries", "keys") if len(sizes) > 1 else sizes[0]
    q, k, v = (td.input(name, (2, 2, length, 4)) for name, length in zip("qkv", (rows, columns, columns), strict=True))
    lengths, given = td.input("lengths", (2,), "int64"), td.input("given", (2, 1, rows, columns), "bool")
    key = td.arange(k.shape[2])
    gap = td.arange(q.shape[2])[:, None] + d.pick(0, k.shape[2] - q.shape[2]) - key
    conditions = [
        gap >= 0,
        gap > 20,
        gap < d.int(1, 40),
        td.abs(gap) <= 9,
        gap % 3 != 1,
        gap * 2 >= -7,
        key < lengths[:, None, None, None],
        given,
        given[:, :, :1],
    ]
    logits = q @ k.transpose(0, 1, 3, 2)
    hidden = d.pick(LOWEST, -np.inf, -1e9, -2.0)
    for _ in range(d.int(1, 3)):
        sees = d.pick(*conditions)
        logits = d.pick(td.where(sees, logits, hidden), logits + td.where(sees, 0, np.float32(hidden)))
    is_capped = d.maybe(True, 0.1)
    graph = td.Graph([q, k, v, lengths, given], {"y": td.nn.softmax(td.tanh(logits) if is_capped else logits) @ v})
    calls = []
    for m, n in sizes:
        band = np.abs(np.arange(n) - d.integers(0, n, 2, 1, 1, 1) - np.arange(m)[:, None] // 9) < d.int(0, 50)
        calls.append([d.floats(2, 2, m, 4), d.floats(2, 2, n, 4), d.floats(2, 2, n, 4), d.integers(-1, n + 1, 2), band])
    return Sample(graph, calls, {"Masks": False} if is_capped or hidden == -2 else {})


def unread_rows(seed):
    d = Draw("rows", seed)
    sizes = [(d.int(1, 3), d.pick(5, 8, 13)) for _ in range(2)]
    sizes = sizes if d.pick(False, True) else sizes[:1]
    shape = ("batch", "length") if len(sizes) > 1 else sizes[0]
    x, places = td.input("x", (*shape, 8)), td.input("places", shape[:1], "int64")
    steps = [
        lambda h: dense(d, h),
        lambda h: td.nn.layer_norm(h + x),
        lambda h: dense(d, h.reshape(-1, 8)).reshape(x.shape),
        lambda h: td.nn.softmax(dense(d, h) @ h.transpose(0, 2, 1)) @ h,
        lambda h: dense(d, h.transpose(1, 0, 2)).transpose(1, 0, 2),
        lambda h: h[:, ::-1] + d.pick(h, 1),
        lambda h: td.concatenate([h[:, 1:], h[:, :1]], 1),
        lambda h: td.pad(h, [(0, 0), (1, 0), (0, 0)])[:, :-1],
        lambda h: h - td.mean(h, 1, keepdims=True),
    ]
    h = x
    for _ in range(d.int(1, 4)):
        h = d.pick(*steps)(h)
    h = dense(d, h)
    ends = [
        h[:, 0],
        h[:, -1],
        h[:, -2:],
        h[:, 1:3],
        h[:, ::4],
        h[0],
        h[:, 3, 2:4],
        h[:, 9:12],
        h[td.arange(x.shape[0]), places],
        h[:, td.constant(np.array([4, 0]))],
    ]
    first = d.int(0, len(ends) - 1)
    outputs = {"y": ends[first]} | d.pick({}, {}, {"z": d.pick(*ends) * 2}, {"z": h})
    calls = [[d.floats(*size, 8), d.integers(-size[1], size[1] - 1, size[0])] for size in sizes]
    return Sample(
        td.Graph([x, places], outputs), calls, {"Unread rows": True} if len(outputs) == 1 and first in (0, 1, 8) else {}
    )


def scattered_edges(seed):
    d = Draw("segments", seed)
    features = d.pick((), (1,), (5,), (16,), (3, 8), (2, 3))
    x, edges = td.input("x", ("nodes", *features)), td.input("edges", (2, "edges"), "int64")
    weights = td.input("weights", ("edges", *features[:-1], 1)[: len(features) + 1])

    def fold(updates, keys, how, start=None):
        start = (
            td.full(x.shape, {"add": 0, "mul": 1, "max": -np.inf, "min": np.inf}[how], "float32")
            if start is None
            else start
        )
        updates = td.broadcast_to(updates, (keys.shape[0], *features))
        if d.pick(False, True):
            return td.scatter_nd(start, keys[:, None], updates, reduction=how)
        spread = td.broadcast_to(keys.reshape(keys.shape[0], *[1] * len(features)), updates.shape)
        return td.scatter_elements(start, spread, updates, reduction=how)

    h = x
    for _ in range(d.int(1, 2)):
        source, target = d.pick((edges[0], edges[1]), (edges[0], edges[1]), (edges[1], edges[0]))
        message = d.pick(
            h[source], h[source] * weights, td.tanh(h[source] - h[target]), td.cumsum(weights, 0) / 9, h[source][::-1]
        )
        kind = d.pick("add", "mean", "max", "min", "mul", "softmax", "last")
        if kind == "mean":
            h = fold(message, target, "add") / td.maximum(fold(td.ones(()), target, "add"), 1)
        elif kind == "softmax":
            scores = td.exp(message - fold(message, target, "max")[target])
            h = fold(scores / fold(scores, target, "add")[target] * h[source], target, "add")
        elif kind == "last":
            h = fold(message, target, None, h)
        else:
            h = fold(td.tanh(message), target, kind, h if kind in ("max", "min") else d.maybe(h))
    calls = []
    for nodes, count in [(1, 3), (4, 0), (d.int(2, 40), d.int(1, 300)), (30, 90)]:
        given = d.integers(d.pick(0, -nodes), nodes - 1, 2, count)
        calls.append([d.floats(nodes, *features), d.pick(given, np.sort(given)), d.floats(count, *weights.shape[1:])])
    return Sample(td.Graph([x, edges, weights], {"y": h}), calls, {})


def gated_experts(seed):
    d = Draw("experts", seed)
    count, width, inner, chosen = d.pick(2, 3, 8), d.pick(4, 8, 20), d.pick(3, 8, 24), d.int(1, 2)
    sizes = d.pick([1, 8, 31, 0], [count], [19])
    x = td.input("x", (sizes[0] if len(sizes) == 1 else "tokens", width))
    up, down = (td.constant(d.floats(count, *shape) / 3) for shape in [(width, inner), (inner, width)])
    bias = td.constant(d.floats(count, inner))
    scores = td.nn.softmax(dense(d, x, count))
    shares, picks = td.topk(scores, chosen)
    gates = {
        "scatter": td.scatter_elements(td.zeros_like(scores), picks, shares, 1),
        "threshold": td.where(scores >= shares[:, -1:], scores, 0),
        "one hot": td.sum((picks[:, :, None] == td.arange(count)).astype("float32") * shares[:, :, None], 1),
        "dense": scores,
        "floor": td.where(scores >= shares[:, -1:], scores, 0.01),
    }
    kind = d.pick(*gates)
    gate = gates[kind]
    every = td.tanh(x @ up + bias[:, None]) @ down
    wide = (x @ up.transpose(1, 0, 2).reshape(width, -1)).reshape(x.shape[0], count, inner)
    repeated = td.broadcast_to(x[:, None], (x.shape[0], chosen, width)).reshape(-1, 1, width)
    spellings = {
        "stacked": lambda: td.sum(every * gate.T[:, :, None], 0),
        "product": lambda: (gate[:, None] @ every.transpose(1, 0, 2))[:, 0],
        "wide": lambda: td.sum((td.tanh(wide).transpose(1, 0, 2) @ down).transpose(1, 0, 2) * gate[:, :, None], 1),
        "loop": lambda: sum(gate[:, e, None] * (td.tanh(x @ up[e]) @ down[e]) for e in range(count)),
        "gathered": lambda: (td.tanh(repeated @ up[picks.flatten()]) @ down[picks.flatten()])[:, 0],
        "returned too": lambda: td.sum(every * gate.T[:, :, None], 0) + td.mean(every, 0),
    }
    spelling = d.pick(*spellings)
    is_sparse = kind not in ("dense", "floor") and spelling not in ("gathered", "returned too")
    skips = {
        "zero are skipped": is_sparse,
        "grouped product": spelling == "gathered" or (is_sparse and spelling != "loop"),
    }
    return Sample(td.Graph([x], {"y": spellings[spelling]()}), [[d.floats(size, width)] for size in sizes], skips)


FAMILIES = [padded_batch, masked_attention, unread_rows, scattered_edges, gated_experts]
