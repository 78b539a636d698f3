"""The model that Triton's Python back end runs. One request is one group."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from cosodrt import images
from cosodrt.errors import CosodrtError, InputError, first_line
from cosodrt.loading import load
from cosodrt.runtime.pipeline import QUIET
from cosodrt.system.resources import choose_threads, cores

logger = logging.getLogger(__name__)
INPUT, OUTPUT = "images", "maps"
BUNDLE, SETTINGS = "bundle", "settings.json"
MAX_IMAGES = 1024
MAX_BYTES = 256 << 20
MAX_PIXELS = 1_000_000_000
_SPLIT = "Send a smaller group or smaller images, or use `cosodrt predict`."


def cores_each(instances: int) -> int:
    """Return how many cores each of this many model instances may use."""
    return max(1, cores() // instances)


def read_request(files: np.ndarray) -> list[images.EncodedImage]:
    """Return a request's image files, or raise an InputError if it exceeds a limit. Only their headers are read."""
    if not len(files):
        raise InputError(f"The request has no images; expected 1 to {MAX_IMAGES} encoded files in '{INPUT}'.")
    if len(files) > MAX_IMAGES:
        raise InputError(f"The request has {len(files)} images; the limit is {MAX_IMAGES}. {_SPLIT}")
    if (size := sum(map(len, files))) > MAX_BYTES:
        raise InputError(f"The request has {size:,} bytes of images; the limit is {MAX_BYTES >> 20} MiB. {_SPLIT}")
    group = [images.EncodedImage(data, f"{INPUT}[{index}]") for index, data in enumerate(files)]
    pixels = 0
    for source in group:
        with images.opened(source) as header:
            pixels += header.width * header.height
    if pixels > MAX_PIXELS:
        raise InputError(
            f"The request has {pixels / 10**6:,.0f} megapixels; the limit is {MAX_PIXELS // 10**6:,}. {_SPLIT}"
        )
    return group


class TritonPythonModel:
    """Triton finds this class by its name, and makes one in each instance's own process."""

    def initialize(self, arguments: dict[str, str]) -> None:
        import triton_python_backend_utils  # This module exists only inside the server.

        self._triton = triton_python_backend_utils
        logging.basicConfig(format="%(message)s")
        logging.getLogger("cosodrt").setLevel(logging.INFO)
        folder = Path(arguments["model_repository"], arguments["model_version"])
        settings = json.loads((folder / SETTINGS).read_text())
        if on_gpu := arguments["model_instance_kind"] == "GPU":
            settings["device"] = f"cuda:{arguments['model_instance_device_id']}"
        instances = sum(group["count"] for group in json.loads(arguments["model_config"])["instance_group"])
        choose_threads(settings.pop("threads", None) or (None if on_gpu else cores_each(instances)))
        self._pipeline = load(folder / BUNDLE, **settings)
        self._encoders = ThreadPoolExecutor(cores())
        logger.info("Running %s.", self._pipeline)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        triton = self._triton
        try:
            group = read_request(triton.get_input_tensor_by_name(request, INPUT).as_numpy())
            maps = (prediction.map for prediction in self._pipeline.iter_predict(group, observer=QUIET))
            files = list(self._encoders.map(images.encode_png, maps))
            return triton.InferenceResponse([triton.Tensor(OUTPUT, np.array(files, object))])
        except InputError as error:
            message, code = str(error), triton.TritonError.INVALID_ARG
        except Exception as error:  # If an exception escaped, Triton would send the caller a traceback.
            message = str(error) if isinstance(error, CosodrtError) else f"{type(error).__name__}: {first_line(error)}."
            code = triton.TritonError.INTERNAL
            logger.error("A request failed. %s", message)
        return triton.InferenceResponse(error=triton.TritonError(message, code))
