"""The layout of one export: a folder with `model.json` or `model.pdmodel`, `model.pdiparams` and `recorded.npz`."""

import zlib

import numpy as np
import paddle
from paddle import inference
from paddle.base.proto import framework_pb2


def generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def run_saved(program, inputs):
    """Paddle Inference's answers, from the files, with none of its graph rewrites."""
    params = program.with_suffix(".pdiparams")
    config = inference.Config(str(program), str(params) if params.exists() else "")
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)
    for name, value in inputs.items():
        predictor.get_input_handle(name).copy_from_cpu(value)
    predictor.run()
    return {name: predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()}


def record(folder, inputs, outputs, name="recorded"):
    arrays = {f"in {key}": value for key, value in inputs.items()}
    np.savez(folder / f"{name}.npz", **arrays, **{f"out {key}": value for key, value in outputs.items()})


def randomise(layer, random):
    """Keeps activations near 1, and gives BatchNorm statistics that matter."""
    for name, parameter in layer.state_dict().items():
        shape = parameter.shape
        if len(shape) > 1:
            value = random.normal(0, (shape[0] if len(shape) == 2 else np.prod(shape[1:])) ** -0.5, shape)
        elif name.endswith(("weight", "scale", "_variance")):
            value = random.uniform(0.5, 1.5, shape)
        else:
            value = random.normal(0, 0.2, shape)
        parameter.set_value(value.astype(np.float32))
    layer.eval()
    return layer


def program_in(folder):
    return next(path for path in folder.iterdir() if path.suffix in (".json", ".pdmodel"))


def without_call_stacks(program):
    """A legacy program records where each op was made, with the paths of this machine."""
    if program.suffix == ".pdmodel":
        message = framework_pb2.ProgramDesc.FromString(program.read_bytes())
        for attribute in (each for block in message.blocks for op in block.ops for each in op.attrs):
            if attribute.name == "op_callstack":
                attribute.ClearField("strings")
        program.write_bytes(message.SerializeToString())
    return program


def save(folder, layer, inputs, shapes):
    folder.mkdir(parents=True)
    specs = [paddle.static.InputSpec(shapes[name], str(value.dtype), name) for name, value in inputs.items()]
    paddle.jit.save(layer, str(folder / "model"), specs)
    (folder / "model.pdiparams.info").unlink(missing_ok=True)
    return without_call_stacks(program_in(folder))


def save_and_record(folder, layer, inputs, shapes):
    record(folder, inputs, run_saved(save(folder, layer, inputs, shapes), inputs))


def pictures(random, *shape):
    """They differ in brightness and colour, so that they keep differing after a global pool."""
    return (random.normal(size=shape) + random.normal(size=(*shape[:2], 1, 1))).astype(np.float32)


def export_layer(folder, layer, *shape):
    """Exports an image model with random weights and an open batch size."""
    random = generator(folder.name)
    save_and_record(folder, randomise(layer, random), {"x": pictures(random, *shape)}, {"x": [None, *shape[1:]]})


class Feeder:
    """Makes the inputs of a static program, and random values for them. A negative size is left open."""

    def __init__(self, name):
        self.random = generator(name)
        self.values = {}
        self.variables = []

    def given(self, value, dtype=np.float32, shape=None):
        name, value = f"x{len(self.values)}", np.asarray(value, dtype)
        self.values[name] = value
        self.variables.append(paddle.static.data(name, [max(n, -1) for n in shape or value.shape], str(value.dtype)))
        return self.variables[-1]

    def __call__(self, *shape, low=-2, high=2):
        return self.given(self.random.uniform(low, high, np.abs(shape)), shape=shape)

    def ints(self, *shape, low=0, high=3, dtype=np.int64):
        return self.given(self.random.integers(low, high, np.abs(shape)), dtype, shape)

    def weight(self, *shape, low=-0.5, high=0.5):
        value = paddle.nn.initializer.Assign(self.random.uniform(low, high, shape).astype(np.float32))
        return paddle.static.create_parameter(shape, "float32", default_initializer=value)


def export_program(folder, build):
    """Saves what `build(feeder)` returns as an inference program."""
    folder.mkdir(parents=True)
    feeder, main, startup = Feeder(folder.name), paddle.static.Program(), paddle.static.Program()
    paddle.seed(0)
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        outputs = paddle.utils.flatten(build(feeder))
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        paddle.static.save_inference_model(str(folder / "model"), feeder.variables, outputs, executor, program=main)
    record(folder, feeder.values, run_saved(without_call_stacks(program_in(folder)), feeder.values))
