"""Models as onnxruntime's own tools rewrite them."""

import logging
import os


def rewritten(path, feeds, rewrite, folder, **options):
    """Writes the model after each step that `rewrite` names, and gives its path. `feeds` calibrate it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.feeds = iter(feeds)

        def get_next(self):
            return next(self.feeds, None)

    logging.disable(logging.WARNING)  # the quantiser's advice
    try:
        for step in rewrite.split(", "):
            source, path = str(path), folder / f"{step}.onnx"
            if step == "extended":
                settings = onnxruntime.SessionOptions()
                settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
                settings.optimized_model_filepath, settings.log_severity_level = str(path), 4
                onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
            elif step == "dynamic":
                quantization.quantize_dynamic(source, path, **options)
            else:
                quantization.quantize_static(
                    source, path, Reader(), quantization.QuantFormat[step], **options
                )
    finally:
        logging.disable(logging.NOTSET)
    return path
