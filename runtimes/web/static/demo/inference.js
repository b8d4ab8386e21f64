// The demo's model, in a worker.
import { loadModel } from "./runtimes.js";

const MAX_THREADS = 4;
let model;

/** Loads the model and runs it on `probe`. Resolves to the backend that ran, and to the output. */
export async function loadDemoModel(artifact, backend, probe) {
  // Half of the cores stay free for the camera and for drawing.
  const threads = Math.min(MAX_THREADS, Math.ceil((navigator.hardwareConcurrency || 1) / 2));
  model = await loadModel(artifact, backend, backend === "wasm" ? threads : 1);
  return { backendUsed: await model.detectBackend([probe]), output: await runModel(probe) };
}

export async function runModel(input) {
  const [output] = await model.run([input]);
  return output instanceof BigInt64Array ? Float32Array.from(output, Number) : output;
}
