// The benchmark page. It runs the jobs that arrive as server-sent events; protocol.py defines the replies.
import { computeMedian } from "./measure.js";
import { describeGpu } from "./runtimes.js";
import { WorkerClient } from "./worker_client.js";

const MAX_TEXT_LENGTH = 400;
const BROWSER_PATTERNS = {
  Edge: /Edg\w*\/(\d+)/,
  Firefox: /(?:Firefox|FxiOS)\/(\d+)/,
  Chrome: /(?:Chrome|CriOS)\/(\d+)/,
  Safari: /Version\/(\d+)/,
};
const status = document.getElementById("status");
let worker = null;
let wasHidden = false;

function sanitizeText(text) {
  return [...text.replace(/[\s\p{Cc}\p{Cs}]+/gu, " ")].slice(0, MAX_TEXT_LENGTH).join("").trim();
}

async function describeDevice() {
  const { userAgent, userAgentData } = navigator;
  const hints = await userAgentData?.getHighEntropyValues(["model"]).catch(() => null);
  const [name, pattern] = Object.entries(BROWSER_PATTERNS).find(([, x]) => x.test(userAgent)) ?? [];
  const gpu = await describeGpu();
  return {
    browser: name ? `${name} ${userAgent.match(pattern)[1]}` : "Browser",
    platform: sanitizeText(hints?.platform || (userAgent.match(/iPhone|iPad|Android|Windows|Mac|Linux/)?.[0] ?? "")),
    model: sanitizeText(hints?.model ?? ""),
    cores: navigator.hardwareConcurrency || 1,
    gpu: gpu && sanitizeText(gpu),
  };
}

function formatBackend(backend, threads) {
  return threads ? `${backend}, ${threads} thread${threads > 1 ? "s" : ""}` : backend;
}

async function runJob(job) {
  worker?.terminate();
  const jobWorker = (worker = new WorkerClient("measure"));
  const row = document.getElementById("rows").insertRow();
  const [fileCell, backendCell, latencyCell] = [0, 1, 2].map(() => row.insertCell());
  fileCell.textContent = job.file;
  backendCell.textContent = formatBackend(job.backend, job.threads);
  latencyCell.textContent = "…";
  status.textContent = "Running. Keep this tab visible and the screen on.";
  navigator.wakeLock?.request().catch(() => {});
  wasHidden = document.hidden;

  const result = await jobWorker
    .call("measureJob", job)
    .catch((error) => ({ model: { type: "failure", message: error.message } }));
  jobWorker.terminate();
  for (const entry of [result.model, result.baseline]) {
    if (entry?.type === "failure") entry.message = sanitizeText(entry.message);
  }
  if (result.model.type === "failure") {
    row.className = "error";
    latencyCell.textContent = "failed";
  } else {
    backendCell.textContent = formatBackend(result.model.backend_used, job.threads && result.model.threads);
    latencyCell.textContent = computeMedian(result.model.latencies_ms).toFixed(2);
  }
  return { type: "result", job_id: job.id, was_hidden: wasHidden, ...result };
}

document.addEventListener("visibilitychange", () => (wasHidden ||= document.hidden));

const device = await describeDevice();
document.getElementById("device").textContent =
  `${device.browser} on ${device.model || device.platform}. ` +
  (device.gpu ? `WebGPU: ${device.gpu}.` : "WebGPU is not available here, so only WASM is timed.");

const events = new EventSource("api");

function stopBenchmark(isComplete) {
  events.close(); // It would otherwise reconnect.
  worker?.terminate();
  status.className = isComplete ? "" : "error";
  status.textContent = isComplete
    ? "Done. You can close this tab."
    : "Disconnected: the command has stopped, or another tab is running the benchmark. See the terminal.";
}

async function sendMessage(message) {
  if (events.readyState === EventSource.CLOSED) return;
  await fetch("api", { method: "POST", body: JSON.stringify(message) }).catch(() => {
    if (events.readyState !== EventSource.CLOSED) stopBenchmark(false);
  });
}

events.onerror = () => stopBenchmark(false);
events.onmessage = async ({ data }) => {
  const message = JSON.parse(data);
  if (message.type === "start") {
    status.textContent = "Waiting for the first file…";
    await sendMessage({ type: "hello", ...device });
  } else if (message.type === "job") {
    await sendMessage(await runJob(message));
  } else {
    stopBenchmark(message.isComplete);
  }
};
