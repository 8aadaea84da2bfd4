"""A Ray instance that talks to nothing beyond this machine's loopback."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock


@contextmanager
def local_ray(cpus: int) -> Iterator[Any]:
    """Ray reads these variables when it is imported, so it must not be imported before."""
    with tempfile.TemporaryDirectory() as home:
        # Unless this file names the provider, Ray asks the clouds' metadata servers, even with its statistics off.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with mock.patch.dict(os.environ, variables):
            import ray

            ray.init("local", num_cpus=cpus, num_gpus=0, include_dashboard=False, object_store_memory=1 << 30)
            try:
                yield ray
            finally:
                ray.shutdown()
