// Loads an artifact on onnxruntime-web or LiteRT.js, in a worker. A worker uses one backend and thread count.
// Tensors in and out are typed arrays in PyTorch's axis order.

export const ARRAY_TYPES = { float32: Float32Array, int64: BigInt64Array };

const LOADERS = { onnx: createOnnxLoader, litert: createLiteRtLoader };
const loaderPromises = {};

/**
 * Loads a model.
 * @param artifact `{url, target, precision, info: {inputs, outputs}}`
 * @param backend "wasm" or "webgpu"
 * @param threads The requested thread count. One is used where the browser supports no more.
 * @returns `{run, loadMs, threads, detectBackend}`; `detectBackend(inputs)` resolves to what really ran.
 */
export async function loadModel(artifact, backend, threads = 1) {
  loaderPromises[artifact.target] ??= LOADERS[artifact.target](backend, crossOriginIsolated ? threads : 1);
  const [loader, bytes] = await Promise.all([loaderPromises[artifact.target], fetchBytes(artifact.url)]);
  const { run, loadMs, isPartial } = await loader.load(new Uint8Array(bytes), artifact);

  async function detectBackend(inputs) {
    if (backend === "wasm" || (await countGpuDispatches(() => run(inputs))) === 0) return "wasm";
    return isPartial ? "webgpu + wasm" : "webgpu";
  }

  return { run, loadMs, threads: loader.threads, detectBackend };
}

export async function fetchBytes(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} returned HTTP ${response.status}`);
  return response.arrayBuffer();
}

/** Resolves to a description of the WebGPU adapter, or to null if there is none. */
export async function describeGpu() {
  const adapter = await navigator.gpu?.requestAdapter().catch(() => null);
  if (!adapter) return null;
  const { vendor, architecture, description } = adapter.info ?? {};
  return [vendor, architecture, description].filter(Boolean).join(" ") || "unnamed adapter";
}

// Both runtimes accept "webgpu" and may then run everything on the CPU.
async function countGpuDispatches(run) {
  const { prototype } = GPUComputePassEncoder;
  const { dispatchWorkgroups } = prototype;
  let count = 0;
  prototype.dispatchWorkgroups = function (...args) {
    count++;
    return dispatchWorkgroups.apply(this, args);
  };
  try {
    await run();
  } finally {
    prototype.dispatchWorkgroups = dispatchWorkgroups;
  }
  return count;
}

async function createOnnxLoader(backend, threads) {
  const ort = await import(`./vendor/onnxruntime-web/ort.${backend}.min.mjs`);
  ort.env.wasm.numThreads = threads;
  // The first session also downloads and starts the runtime, which is not load time.
  await ort.InferenceSession.create(new Uint8Array(), { executionProviders: [backend] }).catch(() => {});

  async function createSession(bytes, isPartial) {
    const extra = { session: { disable_cpu_ep_fallback: isPartial ? "0" : "1" } };
    const options = { executionProviders: [backend], logSeverityLevel: 4, extra };
    const start = performance.now();
    const session = await ort.InferenceSession.create(bytes, options);
    return { session, isPartial, loadMs: performance.now() - start };
  }

  async function load(bytes, { info }) {
    // A session that must not use the CPU fails exactly when some node needs it.
    const strict = backend === "webgpu" && (await createSession(bytes, false).catch(() => null));
    const { session, isPartial, loadMs } = strict || (await createSession(bytes, true));

    async function run(inputs) {
      const feeds = info.inputs.map((spec, i) => [spec.name, new ort.Tensor(spec.dtype, inputs[i], spec.shape)]);
      const results = await session.run(Object.fromEntries(feeds));
      return info.outputs.map((spec) => results[spec.name].data);
    }

    return { run, loadMs, isPartial };
  }

  return { load, threads };
}

async function createLiteRtLoader(backend, threads) {
  const litert = await import("./vendor/litertjs-core/index.js");
  const directory = new URL("vendor/litertjs-core/", import.meta.url).href;
  if (!(await litert.supportsFeature("relaxedSimd"))) threads = 1; // The threaded build requires it.
  // In a worker, Emscripten would look for its files beside the worker's own script.
  self.Module = {
    locateFile: (name) => directory + name,
    mainScriptUrlOrBlob: `${directory}litert_wasm_threaded_internal.js`,
  };
  await litert.loadLiteRt(directory, { threads: threads > 1 });

  async function load(bytes, { info, precision }) {
    const start = performance.now();
    const model = await litert.loadAndCompile(bytes, {
      accelerator: backend,
      cpuOptions: { numThreads: threads },
      gpuOptions: { precision: precision === "fp16" || precision === "int8" ? "fp16" : "fp32" },
    });
    const loadMs = performance.now() - start;
    const inputOrder = matchByName(model.getInputDetails(), info.inputs);
    const outputOrder = matchByName(info.outputs, model.getOutputDetails());

    async function run(inputs) {
      const tensors = inputOrder.map((index) => createTensor(inputs[index], info.inputs[index].shape));
      let results = [];
      try {
        results = await model.run(tensors);
        const arrays = await Promise.all(outputOrder.map((index) => results[index].data()));
        return info.outputs.map((spec, index) => convertOutput(arrays[index], spec));
      } finally {
        for (const tensor of [...tensors, ...results]) tensor.delete();
      }
    }

    return { run, loadMs, isPartial: !model.isFullyAccelerated };
  }

  function createTensor(data, shape) {
    if (shape.length !== 4) return new litert.Tensor(data, [...shape]);
    const [batch, channels, height, width] = shape;
    return new litert.Tensor(transpose(data, channels, height * width), [batch, height, width, channels]);
  }

  function convertOutput(data, { shape, dtype }) {
    const array = shape.length === 4 ? transpose(data, shape[2] * shape[3], shape[1]) : data;
    return dtype === "int64" ? BigInt64Array.from(array, BigInt) : array;
  }

  return { load, threads };
}

/** For each of `items`, the index of the candidate with its name; positions if the names do not all match. */
function matchByName(items, candidates) {
  const indices = items.map(({ name }) => candidates.findIndex((candidate) => candidate.name === name));
  return indices.includes(-1) ? [...items.keys()] : indices;
}

/** Transposes each consecutive `rows` × `columns` matrix. */
function transpose(data, rows, columns) {
  if (rows === 1 || columns === 1) return data;
  const result = new data.constructor(data.length);
  for (let offset = 0, source = 0; offset < data.length; offset += rows * columns) {
    for (let row = 0; row < rows; row++) {
      for (let column = 0; column < columns; column++) result[offset + column * rows + row] = data[source++];
    }
  }
  return result;
}
