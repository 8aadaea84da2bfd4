"""A two-layer decoder in the forms that exporters write, and ONNX Runtime's greedy tokens for it."""

import numpy as np
import onnx
import onnxruntime

VOCABULARY, POSITIONS, WIDTH, LAYERS = 50, 700, 32, 2

LAYER = """
    n{i} = LayerNormalization(h{i}, ones)
    qw{i} = MatMul(n{i}, wq{i})  qr{i} = Reshape(qw{i}, heads)  q{i} = Transpose<perm = [0, 2, 1, 3]>(qr{i})
    kw{i} = MatMul(n{i}, wk{i})  kr{i} = Reshape(kw{i}, heads)  k{i} = Transpose<perm = [0, 2, 1, 3]>(kr{i})
    vw{i} = MatMul(n{i}, wv{i})  vr{i} = Reshape(vw{i}, heads)  v{i} = Transpose<perm = [0, 2, 1, 3]>(vr{i})
    "present.{i}.key" = Concat<axis = 2>("past_key_values.{i}.key", k{i})
    "present.{i}.value" = Concat<axis = 2>("past_key_values.{i}.value", v{i})
    kt{i} = Transpose<perm = [0, 1, 3, 2]>("present.{i}.key")
    raw{i} = MatMul(q{i}, kt{i})  s{i} = {scale}(raw{i}{by})  b{i} = Add(s{i}, bias)  p{i} = Softmax(b{i})
    a{i} = MatMul(p{i}, "present.{i}.value")  at{i} = Transpose<perm = [0, 2, 1, 3]>(a{i})
    ar{i} = Reshape(at{i}, merged)  o{i} = MatMul(ar{i}, wo{i})  h{next} = Add(h{i}, o{i})
"""
START = """
    past_list = Shape<start = 2, end = 3>("past_key_values.0.key")  new_list = Shape<start = 1>(input_ids)
    total_list = Add(past_list, new_list)  past_size = Squeeze(past_list)  total_size = Squeeze(total_list)
    keys = Range(zero, total_size, one)  counted = Range(past_size, total_size, one)
    queries = Unsqueeze(counted, axis1)  earlier = LessOrEqual(keys, queries)  words = Gather(vocabulary, input_ids)
"""
STARTS = {
    "masked": """real = Cast<to = 9>(attention_mask)  real4 = Unsqueeze(real, middle)  visible = And(earlier, real4)
        bias = Where(visible, nothing, lowest)  places = Gather(table, position_ids)""",
    "summed": """counts = CumSum(attention_mask, one)  latest = Slice(counts, past_list, total_list, axis1)
        like = Shape(input_ids)  rows = Reshape(latest, like)  at = Sub(rows, one)  places = Gather(table, at)
        bias = Where(earlier, nothing, lowest)""",
    "counted": "bias = Where(earlier, nothing, lowest)  places = Gather(table, counted)",
    "sliced": "bias = Where(earlier, nothing, lowest)  places = Slice(table, past_list, total_list)",
}


def decoder(start="masked", unfused=False, seed=0):
    """Without a mask it counts positions itself. No fused attention has the scores that `unfused` gives."""
    masked = start == "masked"
    rng = np.random.default_rng(seed)
    caches = [f"{i}.{kind}" for i in range(LAYERS) for kind in ("key", "value")]
    inputs = ["int64[batch, new] input_ids"]
    inputs += ["int64[batch, total] attention_mask"] if "attention_mask" in STARTS[start] else []
    inputs += ["int64[batch, new] position_ids"] if masked else []
    inputs += [f'float[batch, 2, past, 16] "past_key_values.{name}"' for name in caches]
    outputs = [f"float[batch, new, {VOCABULARY}] logits"] + [f'float[?, ?, ?, ?] "present.{name}"' for name in caches]
    scaling = {"scale": "Softsign", "by": ""} if unfused else {"scale": "Mul", "by": ", quarter"}
    body = f"{START} {STARTS[start]}  h0 = Add(words, places)"
    body += "".join(LAYER.format(i=i, next=i + 1, **scaling) for i in range(LAYERS))
    body += f"last = LayerNormalization(h{LAYERS}, ones)  logits = MatMul(last, head)"
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = onnx.parser.parse_model(f"{header} g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}")
    floats = {"vocabulary": rng.normal(size=(VOCABULARY, WIDTH)), "table": rng.normal(size=(POSITIONS, WIDTH))}
    floats |= {f"w{kind}{i}": rng.normal(size=(WIDTH, WIDTH)) / 4 for i in range(LAYERS) for kind in "qkvo"}
    floats |= {"head": rng.normal(size=(WIDTH, VOCABULARY)) / 3, "ones": np.ones(WIDTH), "nothing": 0}
    floats |= {"lowest": np.finfo(np.float32).min} | ({} if unfused else {"quarter": 0.25})
    integers = {"zero": 0, "one": 1, "axis1": [1], "heads": [0, 0, 2, 16], "merged": [0, 0, WIDTH]}
    integers |= {"middle": [1, 2]} if masked else {}
    for values, dtype in ((floats, np.float32), (integers, np.int64)):
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.array(value, dtype), name) for name, value in values.items()
        )
    return model.SerializeToString()


def step_inputs(names, tokens, past):
    """For rows of `tokens` that follow `past` others."""
    tokens = np.atleast_2d(tokens)
    rows, new = tokens.shape
    feeds = {
        "input_ids": tokens,
        "attention_mask": np.ones((rows, past + new), np.int64),
        "position_ids": np.tile(np.arange(past, past + new), (rows, 1)),
    }
    return {name: array for name, array in feeds.items() if name in names}


class Oracle:
    """ONNX Runtime on whole texts, with an empty past."""

    def __init__(self, model):
        self.session = onnxruntime.InferenceSession(model)
        self.names = [each.name for each in self.session.get_inputs()]

    def logits(self, tokens):
        feeds = step_inputs(self.names, tokens, 0)
        empty = np.zeros((len(feeds["input_ids"]), 2, 0, 16), np.float32)
        return self.session.run(["logits"], {name: feeds.get(name, empty) for name in self.names})[0]

    def greedy(self, prompt, count):
        text = list(prompt)
        for _ in range(count):
            text.append(int(self.logits(text)[0, -1].argmax()))
        return text[len(prompt) :]
