"""Serves the Tensorkiln engine beside this file through Triton's Python backend."""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import tensorkiln
from tensorkiln.gpu_batches import GpuBatches


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        on_gpu = arguments["model_instance_kind"] == "GPU"
        device = f"cuda:{arguments['model_instance_device_id']}" if on_gpu else "cpu"
        self.engine = tensorkiln.load(Path(__file__).with_name("model.kiln"), device=device)
        self.gpu = GpuBatches(self.engine) if on_gpu else None
        self.inputs = self.engine.inputs
        config = json.loads(arguments["model_config"])
        names = Path(__file__).with_name("names.json")
        self.served_names = json.loads(names.read_bytes()) if names.exists() else {}
        self.batched = config.get("max_batch_size", 0) > 0
        # Versions share one config, which may also have been edited, so the engine has the last word.
        self.joins = self.batched and not self.engine.batching_problem
        try:
            for bound in ("min", "opt"):
                shapes = [[size or 1 for size in getattr(spec, bound)] for spec in self.inputs]
                self.engine.run(
                    {s.name: np.zeros(shape, s.dtype) for s, shape in zip(self.inputs, shapes, strict=True)}
                )
        except ValueError as error:
            triton.Logger.log_warn(
                f"The model takes no zeros of its smallest or usual shape, so it starts cold: {error}"
            )

    def execute(self, requests: list[Any]) -> list[Any]:
        if self.joins and len(requests) > 1:
            try:
                return self.answer(requests)
            except (tensorkiln.Error, ValueError):
                pass  # One bad request must not fail the others, so each is tried alone.
        return [self.answer_alone(request) for request in requests]

    def answer_alone(self, request: Any) -> Any:
        try:
            return self.answer([request])[0]
        except (tensorkiln.Error, ValueError) as error:
            return triton.InferenceResponse(error=triton.TritonError(str(error)))

    def served_name(self, kind: str, name: str) -> str:
        return str(self.served_names.get(kind, {}).get(name, name))

    def answer(self, requests: list[Any]) -> list[Any]:
        """Results stay on the GPU if any input came there."""
        parts = [
            [triton.get_input_tensor_by_name(request, self.served_name("input", spec.name)) for request in requests]
            for spec in self.inputs
        ]
        if self.gpu and not all(tensor.is_cpu() for tensors in parts for tensor in tensors):
            results = self.run_on_gpu(self.gpu, parts)
        else:
            results = self.run_on_host(parts)
        return [triton.InferenceResponse(list(tensors)) for tensors in zip(*results, strict=True)]

    # Triton has no scalars: a tensor with no axis but the batch has one more, of size 1, on its way in and out.

    def run_on_host(self, parts: list[list[Any]]) -> list[list[Any]]:
        feeds, rows = {}, []
        for spec, tensors in zip(self.inputs, parts, strict=True):
            arrays = [tensor.as_numpy() for tensor in tensors]
            rows = [len(array) for array in arrays]
            joined = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
            feeds[spec.name] = joined.reshape(joined.shape[: len(spec.shape)])
        results = []
        for name, result in self.engine.run(feeds).items():
            served = result[..., None] if result.ndim == self.batched else result
            pieces = np.split(served, list(accumulate(rows[:-1]))) if len(rows) > 1 else [served]
            results.append([triton.Tensor(self.served_name("output", name), piece) for piece in pieces])
        return results

    def run_on_gpu(self, gpu: GpuBatches, parts: list[list[Any]]) -> list[list[Any]]:
        capsules = [[tensor.to_dlpack() for tensor in tensors] for tensors in parts]
        return [
            [triton.Tensor.from_dlpack(self.served_name("output", name), piece) for piece in pieces]
            for name, pieces in gpu.run(capsules, least_rank=self.batched + 1).items()
        ]
