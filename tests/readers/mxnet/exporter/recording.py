"""The layout of one export: a folder with `model-symbol.json`, `model-NNNN.params` and `recorded.npz`."""

import zlib

import mxnet as mx
import numpy as np


def generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def record(folder, inputs, outputs, name="recorded"):
    arrays = {f"in {key}": value for key, value in inputs.items() if not key.endswith("_label")}
    np.savez(folder / f"{name}.npz", **arrays, **{f"out {key}": value for key, value in outputs.items()})


def random_weight(random, name, shape):
    """Keeps activations near 1, and gives BatchNorm statistics that matter."""
    if name.endswith(("gamma", "_var")):
        return random.uniform(0.5, 1.5, shape)
    return random.normal(0, np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.2, shape)


def run_saved(prefix, inputs, epoch=0):
    """MXNet's answers, from the files that it wrote."""
    symbol, args, aux = mx.model.load_checkpoint(str(prefix), epoch)
    shapes = {name: value.shape for name, value in inputs.items()}
    if not all(symbol.infer_shape_partial(**shapes)[1]):
        # Branches and loops have no shapes until they run.
        arrays = args | aux | {name: mx.nd.array(value, dtype=value.dtype) for name, value in inputs.items()}
        results = mx.nd.CachedOp(symbol)(*(arrays[name] for name in symbol.list_inputs()))
    else:
        executor = symbol.simple_bind(mx.cpu(), "null", {name: value.dtype for name, value in inputs.items()}, **shapes)
        executor.copy_params_from(args, aux, allow_extra_params=True)
        results = executor.forward(is_train=False, **inputs)
    return {name: result.asnumpy() for name, result in zip(symbol.list_outputs(), results, strict=True)}


class Feeder:
    """Makes input variables, and random values for them."""

    def __init__(self, name):
        self.random = generator(name)
        self.values = {}

    def given(self, value, dtype=np.float32):
        name = f"x{len(self.values)}"
        self.values[name] = np.asarray(value, dtype)
        return mx.sym.var(name, dtype=dtype)

    def __call__(self, *shape, low=-2, high=2):
        return self.given(self.random.uniform(low, high, shape))

    def whole(self, *shape, low=0, high=3):
        return self.given(self.random.integers(low, high, shape))


def export_symbols(folder, build):
    """Saves what `build(feeder)` returns."""
    feeder = Feeder(folder.name)
    with mx.name.NameManager():
        export_checkpoint(folder, mx.sym.Group(build(feeder)), feeder.values)


def export_checkpoint(folder, symbol, inputs):
    """Saves a symbol with random weights."""
    folder.mkdir(parents=True)
    random = generator(f"weights of {folder.name}")
    arg_shapes, _, aux_shapes = symbol.infer_shape_partial(**{name: value.shape for name, value in inputs.items()})

    def weights(names, shapes):
        return {
            name: mx.nd.array(random_weight(random, name, shape))
            for name, shape in zip(names, shapes, strict=True)
            if name not in inputs and not name.endswith("_label")
        }

    args, aux = weights(symbol.list_arguments(), arg_shapes), weights(symbol.list_auxiliary_states(), aux_shapes)
    mx.model.save_checkpoint(str(folder / "model"), 0, symbol, args, aux, remove_amp_cast=False)
    record(folder, inputs, run_saved(folder / "model", inputs))


def export_block(folder, block, *shape):
    """Exports a Gluon block with random weights."""
    folder.mkdir(parents=True)
    random = generator(folder.name)
    data = random.normal(size=shape).astype(np.float32)
    # Pictures that differ in brightness and colour keep differing after a global pool.
    data += random.normal(size=shape[:2] + (1,) * (len(shape) - 2)).astype(np.float32)
    block.initialize(mx.init.Zero())
    block.hybridize()
    block(mx.nd.array(data[:1]))
    for name, parameter in block.collect_params().items():
        parameter.set_data(mx.nd.array(random_weight(random, name, parameter.shape)))
    block.export(str(folder / "model"))
    record(folder, {"data": data}, run_saved(folder / "model", {"data": data}))
