"""A fake of LiteRT's benchmark_model, with its flags and log format. It runs the model on the host.

$FAKE_GPU selects the behaviour of a run that requests the GPU.
"""

import os
import sys
import time
from pathlib import Path

PHONE = Path(os.environ["FAKE_PHONE"])
flags = dict(argument.removeprefix("--").split("=", 1) for argument in sys.argv[1:])
gpu = os.environ.get("FAKE_GPU", "works") if flags["use_gpu"] == "true" else None
with (PHONE / "invocations").open("a") as invocations:
    print(os.getpid(), Path(flags["graph"]).name, file=invocations)

if gpu == "hangs":
    time.sleep(60)
if gpu == "unplugs":
    (PHONE / "devices").write_text("")
    sys.exit()
if gpu == "refuses":
    sys.exit("ERROR: Failed to apply GPU delegate.\nERROR: Benchmarking failed.")

import numpy as np  # noqa: E402
from ai_edge_litert.interpreter import Interpreter  # noqa: E402

start = time.perf_counter()
interpreter = Interpreter(flags["graph"], num_threads=int(flags["num_threads"]))
interpreter.allocate_tensors()
if gpu == "absent":
    print("WARN: The GPU delegate compile options are only supported on Android or iOS platforms.")
elif gpu:
    print("VERBOSE: Replacing 1 out of 1 node(s) with delegate (TfLiteGpuDelegateV2) node, ...")
print(f"INFO: Initialized session in {(time.perf_counter() - start) * 1e3:g}ms.")

if "input_layer" in flags:
    files = dict(item.split(":") for item in flags["input_layer_value_files"].split(","))
    layers = flags["input_layer"].split(","), flags["input_layer_shape"].split(":")
    for name, shape, tensor in zip(*layers, interpreter.get_input_details(), strict=True):
        values = np.fromfile(files[name], np.float32).reshape([int(side) for side in shape.split(",")])
        interpreter.set_tensor(tensor["index"], values)

for runs in (2, int(flags["num_runs"])):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        interpreter.invoke()
        times.append(1 + int((time.perf_counter() - start) * 1e6))
    p5, median, p95 = (sorted(times)[runs * rank // 100] for rank in (5, 50, 95))
    print(
        f"INFO: count={runs} first={times[0]} curr={times[-1]} min={min(times)} max={max(times)} "
        f"avg={np.mean(times):g} std={int(np.std(times))} p5={p5} median={median} p95={p95}\n"
    )
print("INFO: Memory footprint delta from the start of the tool (MB): init=3.5 overall=6.25")

with open(flags["output_filepath"], "wb") as output:
    for tensor in interpreter.get_output_details():
        values = interpreter.get_tensor(tensor["index"])
        if gpu == "works" and flags.get("gpu_precision_loss_allowed") != "false":
            values = values.astype(np.float16).astype(np.float32)
        output.write((values * np.float32(np.nan if gpu == "overflows" else 1)).tobytes())
