// Loads the demo's model in a worker, and uses WebGPU only if it agrees with WASM.
import { describeGpu } from "./runtimes.js";
import { WorkerClient } from "./worker_client.js";

const MAX_GPU_ERROR = { fp32: 2e-2, fp16: 5e-2, int8: 0.15 };

/**
 * @returns `{worker, backendUsed, warning}`. `warning` is a message key and its arguments if `backend` is
 *   "webgpu" and the model was loaded on WASM instead.
 */
export async function openModel(artifact, backend, task) {
  const [black, white] = task.preprocessing.pixel_range;
  const probe = new Float32Array(task.input.length);
  for (let i = 0; i < probe.length; i++) probe[i] = black + (white - black) * ((i * 0.6180339887) % 1);

  async function startWorker(workerBackend) {
    const worker = new WorkerClient("inference");
    try {
      return { worker, ...(await worker.call("loadDemoModel", { ...artifact, info: task.info }, workerBackend, probe)) };
    } catch (error) {
      worker.terminate();
      throw error;
    }
  }

  const cpu = await startWorker("wasm");
  if (backend === "wasm") return cpu;
  if (!(await describeGpu())) return { ...cpu, warning: ["noWebGpu"] };
  try {
    const gpu = await startWorker("webgpu");
    const error = computeRelativeError(gpu.output, cpu.output);
    const isCorrect = error <= MAX_GPU_ERROR[artifact.precision ?? "fp32"];
    (isCorrect ? cpu : gpu).worker.terminate();
    return isCorrect ? gpu : { ...cpu, warning: ["webGpuFailed", `L2 ${error.toExponential(1)}`] };
  } catch (error) {
    return { ...cpu, warning: ["webGpuFailed", error.message] };
  }
}

function computeRelativeError(actual, expected) {
  const computeNorm = (values) => Math.sqrt(values.reduce((sum, value) => sum + value * value, 0));
  return computeNorm(expected.map((value, i) => actual[i] - value)) / Math.max(computeNorm(expected), 1e-30);
}
