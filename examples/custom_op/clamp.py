"""A custom op from Python: example::Clamp limits its input to plus or minus the attribute `limit`.

python clamp.py MODEL
"""

import sys

import numpy as np

import tensorkiln


def clamp_on_cpu(call: tensorkiln.CustomCall) -> None:
    x, limit = call.inputs[0], call.node.attributes.get("limit", 1.0)
    np.clip(x, -limit, limit, out=call.output(0, x.shape))


def clamp_on_gpu(call: tensorkiln.CustomCall) -> None:
    import torch

    limit = call.node.attributes.get("limit", 1.0)
    stream = torch.cuda.ExternalStream(call.stream) if call.stream else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        x = torch.from_dlpack(call.inputs[0])
        torch.clamp(x, -limit, limit, out=torch.from_dlpack(call.output(0, x.shape)))


CLAMP = tensorkiln.CustomOp("example::Clamp", lambda node, inputs: inputs, cpu=clamp_on_cpu, cuda=clamp_on_gpu)

if __name__ == "__main__":
    print(tensorkiln.build(sys.argv[1], custom_ops=[CLAMP]).summary())
