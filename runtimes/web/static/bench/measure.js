// Measures one job in a worker, by the method of runtimes/bench/worker.py and runtimes/utils/timing.py.
import { ARRAY_TYPES, fetchBytes, loadModel } from "./runtimes.js";

// A call that is shorter than the timer's resolution reads as zero.
const MIN_LATENCY_MS = 0.001;

export async function measureJob(job) {
  const model = await prepareModel(job.model, job);
  const baseline =
    job.baseline &&
    (await prepareModel(job.baseline, job).catch((error) => ({ failure: String(error?.message ?? error) })));
  const timed = baseline && !("failure" in baseline) ? [model, baseline] : [model];
  // A model that takes seconds gets few runs, to bound the total time.
  const minRuns = Math.floor(Math.min(Math.max((2000 * job.timing.seconds) / model.firstMs, 3), 10));
  const latencies = await timeAlternately(timed.map(({ infer }) => infer), minRuns, job.timing);
  const sustained = await measureSustained(model.infer, job.timing);
  return {
    model: await model.createMessage(latencies[0]),
    baseline: latencies[1]
      ? await baseline.createMessage(latencies[1])
      : baseline && { type: "failure", message: baseline.failure },
    sustained,
  };
}

export function computeMedian(values) {
  const sorted = Float64Array.from(values).sort();
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

async function prepareModel(artifact, { backend, threads }) {
  const model = await loadModel(artifact, backend, threads ?? 1);
  const buffers = await Promise.all(artifact.inputUrls.map(fetchBytes));
  const inputs = artifact.info.inputs.map(({ dtype }, index) => new ARRAY_TYPES[dtype](buffers[index]));
  const infer = () => model.run(inputs);
  const encodeOutputs = async (outputs) => (artifact.isChecked ? encodeBase64(outputs) : "");
  const start = performance.now();
  const outputs = await infer();
  const firstMs = Math.max(performance.now() - start, MIN_LATENCY_MS);
  const firstOutputs = await encodeOutputs(outputs);
  const backendUsed = await model.detectBackend(inputs);

  const createMessage = async (latencies) => ({
    type: "measurement",
    backend_used: backendUsed,
    threads: model.threads,
    load_ms: Math.max(model.loadMs, MIN_LATENCY_MS),
    first_ms: firstMs,
    latencies_ms: latencies,
    outputs: [firstOutputs, await encodeOutputs(await infer())],
  });
  return { infer, firstMs, createMessage };
}

async function timeAlternately(calls, minRuns, { seconds, warmupFraction, sliceSeconds, maxSampleCount }) {
  for (const call of calls) await sampleLatencies(call, seconds * warmupFraction, Math.floor(minRuns / 3));
  const latencies = calls.map(() => []);
  const deadline = performance.now() + 1000 * seconds * calls.length;
  while (performance.now() < deadline || latencies.some((samples) => samples.length < minRuns)) {
    for (const [index, call] of calls.entries()) {
      latencies[index].push(...(await sampleLatencies(call, Math.min(seconds, sliceSeconds))));
    }
  }
  return latencies.map((samples) => samples.slice(0, maxSampleCount));
}

async function measureSustained(call, { sustainedSeconds, windowCount }) {
  const windows = [];
  const start = performance.now();
  for (let elapsed = 0; elapsed < sustainedSeconds; elapsed = (performance.now() - start) / 1000) {
    const latencies = await sampleLatencies(call, sustainedSeconds / windowCount);
    windows.push([Number(elapsed.toFixed(2)), computeMedian(latencies)]);
  }
  return windows;
}

async function sampleLatencies(call, seconds, minRuns = 1) {
  const latencies = [];
  const deadline = performance.now() + 1000 * seconds;
  while (latencies.length < minRuns || performance.now() < deadline) {
    const start = performance.now();
    await call();
    latencies.push(Math.max(performance.now() - start, MIN_LATENCY_MS));
  }
  return latencies;
}

function encodeBase64(arrays) {
  const dataUrl = new FileReaderSync().readAsDataURL(new Blob(arrays));
  return dataUrl.split(",")[1] ?? "";
}
